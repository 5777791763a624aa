"""The alert rules, run by promtool on metrics that the package really writes."""

import re
import subprocess

import pytest
import yaml

from slurm_scratch.admin.check import loss, metrics
from slurm_scratch.admin.fault import Fault
from slurm_scratch.admin.report import usage_report
from slurm_scratch.admin.status import status
from slurm_scratch.config import Config
from tests.rigs.installed import CHECKOUT

pytestmark = pytest.mark.needs("promtool")

RULES = CHECKOUT / "packaging/alerts.yaml"
HOURS = 7


def samples(faults=(), parked=(), dropped=0, backing="disk"):
    node = status.unready(Config(), None) | {"parked": parked}
    text = metrics.render(node, faults, usage_report.total([]) | {"dropped": dropped}, backing)
    return dict(re.findall(r"^(slurm\S+) (\d+)$", text, re.M))


FAILING = {"bytes": 1, "reason": "disk quota exceeded", "state": "waiting", "progress": None}
# What a node writes after its first ten minutes, and the alerts that must follow.
CASES = {
    "healthy": (samples(), []),
    "read-only": (samples([Fault("write", "", "")]), ["ScratchNotReady"]),
    "dead disk": (
        samples([loss.DiskFault("disk", "", "", disks=("one",))]),
        ["ScratchNotReady", "ScratchDiskFailed"],
    ),
    "dropped": (samples(dropped=1), ["ScratchResultsDropped"]),
    "parked": (samples(parked=[FAILING]), ["ScratchRescueFailing"]),
    "worn": (samples([Fault("nvme", "", "", False)]), ["ScratchWarning"]),
    "in RAM": (samples(backing="ram"), ["ScratchLeftItsDisk"]),
    "no check": (samples(), ["ScratchCheckStale"]),
}


def scenario(name):
    later, alerts = CASES[name]
    values = {series: f"{first}x10 {later[series]}x{HOURS * 60}" for series, first in samples().items()}
    values["slurm_scratch_check_timestamp_seconds"] = f"0+{0 if name == 'no check' else 60}x{HOURS * 60}"
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{HOURS}h",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts],
    }
    series = [{"series": series, "values": text} for series, text in values.items()]
    return {"name": name, "interval": "1m", "input_series": series, "promql_expr_test": [firing]}


def test_each_rule_fires_for_its_fault_and_no_other(tmp_path):
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES)], "tests": list(map(scenario, CASES))})
    )
    for command in ["check", "rules", RULES], ["test", "rules", tmp_path / "test.yaml"]:
        done = subprocess.run(["promtool", *command], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
    tried = {alert for _, alerts in CASES.values() for alert in alerts}
    assert tried == set(re.findall(r"alert: (\w+)", RULES.read_text()))

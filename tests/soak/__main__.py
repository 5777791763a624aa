"""Runs many short jobs on a cluster that is being mistreated, and counts the harm. See docs/testing.md."""

import argparse
import contextlib
import math
import subprocess
import sys
import time
from collections import Counter

from tests.rigs import first_release
from tests.rigs.cluster import Cluster
from tests.rigs.installed import public_directory
from tests.rigs.node import Node
from tests.soak import audit, plan, saves, storage, throughput
from tests.soak.guest import GuestCluster
from tests.soak.nodes import Nodes
from tests.soak.workload import Workload, furnish_homes

# Short times, so that evictions and retries happen among the jobs.
_CONFIG = "cache: {max_age: 2s}\nrescue: {retry: 2s}\nquota:\n  enabled: true\n"
_IN_GUEST = "  unit: 1M\n  timeout: 60s\ndisks: {wait: 0}\n"
# So that Slurm soon gives up on a node that is cut off.
_IMPATIENT = "SlurmdTimeout=12\nMessageTimeout=6"
# About how many times as slow the guest is.
_EMULATION = 15
_SLURM_CONF = """
MinJobAge=3600
# This also sets the pause after a requeue. A job that starts sooner may get no Prolog, and drain its node.
AuthInfo=cred_expire=20
# A slurmstepd that is cut off waits a minute to try again, and by default is then taken to be unkillable.
UnkillableStepTimeout=180
"""


def soak(cluster, given):
    """Whether no harm was done."""
    seed = given.seed
    furnish_homes(cluster, seed)
    for node in cluster.nodes:
        cluster.on(node, f"install -D /dev/null {audit.SITE_FILE}")
    workload = Workload(cluster, seed, in_queue=3 if given.quotas else given.in_queue)
    nodes, start, slowness = Nodes(cluster, seed), time.monotonic(), _EMULATION if given.quotas else 1
    plans = plan.with_quotas(seed) if given.quotas else plan.short_jobs(seed, given.first_release)
    deadline = start + given.minutes * 60
    for resident in plan.residents(cluster.nodes, given.first_release):
        workload.submit(resident)
    try:
        with nodes.watched(slowness) if given.quotas else nodes.troubled():
            workload.run(plans, given.jobs, start + given.submit_minutes * 60, deadline)
        with nodes.watched(slowness):
            workload.finish(deadline)
    finally:
        for node in cluster.nodes:
            nodes.keep_syslog(node)
    seconds = time.monotonic() - start
    for node in cluster.nodes:
        nodes.watch(node)
    print(f"{len(workload.jobs) - len(cluster.nodes)} jobs with seed {seed} took {seconds:.0f} s")
    return report(cluster, workload, nodes)


def report(cluster, workload, nodes):
    left, entries, logs = audit.leftovers(cluster), audit.ledger(cluster), audit.logs(cluster)
    plans = {job.plan.name: job.plan for job in workload.jobs}
    dests = {name: storage.from_outside(cluster, each.directory) for name, each in plans.items()}
    (unpacked := cluster.home("unpacked")).mkdir()
    contents = {
        name: audit.unpack(dest, unpacked / name) if plans[name].is_archive else dest
        for name, dest in dests.items()
    }
    results = [
        (each, audit.where_saved(contents[each.job], each, plans[each.job].is_archive))
        for each in audit.declared_results(entries)
    ]
    assert results, "no job made a result"
    judged = saves.Saves(contents, plans, entries, results, logs, cluster.home)
    untidy = [plans[name] for name, dest in dests.items() if saves.temporaries(dest)]
    workload.use_again(untidy)

    def reported(what):
        return [entry for entry in entries if entry.what == what]

    failed = [job for job in workload.jobs if job.should_complete and job.state != "COMPLETED"]
    limited = [name for name, each in plans.items() if each.size]
    facts = workload.events + nodes.events + judged.facts
    facts.update(f"jobs of kind {job.plan.kind}" for job in workload.jobs)
    facts.update(f"jobs with {option}" for job in workload.jobs for option in job.plan.options)
    facts["jobs with an archive as DEST"] = sum(job.plan.is_archive for job in workload.jobs)
    facts["requeues by --requeue"] = sum(log.count("is requeued for attempt") for log in logs.values())
    facts["tasks that read another member's cache entry"] = len(reported("shared"))
    facts.update(f"jobs {job.state.lower()}" for job in workload.jobs)
    facts.update(f"declared results {outcome}" for _, outcome in results if outcome != "lost")
    facts["jobs that failed though not cancelled or killed"] = len(failed)
    facts["jobs that met their limit"] = sum("No space left" in logs.get(name, "") for name in limited)
    facts["tasks on a node that had rebooted under their job"] = len(reported("rebooted"))
    facts["DESTs with temporaries until the next job"] = len(untidy)
    _print("What happened", dict(sorted(facts.items())))
    for job in failed[:20]:
        log = logs.get(f"{job.plan.name}.{job.id}.0") or logs.get(job.plan.name, "")
        print(f"    {job.plan.name}: {log.strip()[-300:]!r}")

    harm = {
        "drained nodes": nodes.drains,
        "live files deleted": sorted(set(map(str, reported("deleted")))) + audit.bystanders_deleted(cluster),
        "declared results lost": [result for result, outcome in results if outcome == "lost"],
        "names that differ from the same job in place": judged.different,
        "resumes from a state that never existed": judged.impossible,
        "newer files overwritten": judged.overwritten,
        '"saved" reported falsely': judged.false,
        "temporaries left in DEST": [path for each in untidy for path in saves.temporaries(dests[each.name])],
        "directories readable by another user": sorted(nodes.exposed),
        "bytes left over": list(left),
        "starts without a directory": reported("homeless")
        + [name for name, log in logs.items() if "the prolog makes it" in log],
        "wrong copies staged in": reported("miscopied"),
        "jobs that hung": [
            job.plan.name
            for job in workload.jobs
            if job.state == "TIMEOUT" and job.id not in nodes.crashed_jobs
        ],
        "jobs that met a bug": [
            name for name, log in logs.items() if "Traceback" in log or "a bug in" in log
        ],
    }
    counts = Counter({name: len(cases) for name, cases in harm.items()})
    counts["bytes left over"] = sum(left.values())
    _print("Each of these must be 0", counts)
    for name, cases in harm.items():
        for case in cases[:10]:
            print(f"    {name}: {case}")
    return not counts.total()


def _print(title, counts):
    print(title)
    for name, count in counts.items():
        print(f"  {name:<60}{count:>8}")


def keep_evidence(cluster):
    directory = public_directory("soak")
    logs = [path.relative_to(cluster.dir) for top in ("", "n*/") for path in cluster.dir.glob(f"{top}*log")]
    subprocess.run(["cp", "-a", "--parents", "home", *logs, directory], cwd=cluster.dir, check=False)
    if (project := storage.from_outside(cluster, storage.MOUNT)).exists():
        subprocess.run(["cp", "-a", project, directory], check=False)
    print(f"The logs, ledgers and results are in {directory}")


@contextlib.contextmanager
def new_cluster(given):
    if given.quotas:
        with GuestCluster(_CONFIG + _IN_GUEST, _SLURM_CONF) as cluster:
            cluster.on("login", "journalctl --follow --identifier=slurm-scratch >/run/syslog 2>&1 &")
            yield cluster
        return
    bin = first_release.environment() / "bin" if given.first_release else None
    setup, conf = storage.setup(given.jobs), _IMPATIENT + _SLURM_CONF
    with Cluster(4, local="xfs", config=_CONFIG, conf=conf, setup=setup, bin=bin) as cluster:
        for node in cluster.nodes:
            Node(cluster, node)  # Gives it a system log.
        yield cluster


def main():
    parser = argparse.ArgumentParser(prog="tests.soak", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="0 leaves out the counting run")
    parser.add_argument("--in-queue", type=int, default=14, help="the most jobs that run or wait at a time")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=60, help="fail if the jobs take longer")
    parser.add_argument("--submit-minutes", type=float, default=math.inf, help="submit no job after this")
    parser.add_argument("--first-release", action="store_true", help=f"try release {first_release.VERSION}")
    parser.add_argument("--quotas", action="store_true", help="one node in a guest, with limits enforced")
    parser.add_argument("--throughput-jobs", type=int, default=200, help="0 leaves out the comparison")
    parser.add_argument("--keep", action="store_true", help="keep the logs even if no harm was done")
    given, harmless = parser.parse_args(), True
    if given.jobs:
        with new_cluster(given) as cluster:
            harmless = False
            try:
                harmless = soak(cluster, given)
            finally:
                if given.keep or not harmless:
                    keep_evidence(cluster)
    if given.throughput_jobs:
        throughput.compare(given.throughput_jobs)
    return 0 if harmless else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs many short jobs on a cluster that is being mistreated, and counts the harm. See docs/soak.md."""

import argparse
import subprocess
import sys
import time
from collections import Counter

from tests.rigs.cluster import Cluster
from tests.rigs.installed import public_directory
from tests.rigs.node import Node
from tests.soak import audit, plan, throughput
from tests.soak.nodes import Nodes
from tests.soak.workload import Workload, furnish_homes

# Short times, so that evictions and retries happen among the jobs.
_CONFIG = "cache: {max_age: 2s}\nrescue: {retry: 2s}\n"


def soak(cluster, count, seed, minutes):
    """Whether no harm was done."""
    furnish_homes(cluster, seed)
    for node in cluster.nodes:
        cluster.on(node, f"install -D /dev/null {audit.SITE_FILE}")
    workload, nodes, start = Workload(cluster, seed), Nodes(cluster, seed), time.monotonic()
    deadline = start + minutes * 60
    for resident in plan.residents(len(cluster.nodes)):
        workload.submit(resident)
    with nodes.troubled():
        workload.run(plan.short_jobs(count, seed), deadline)
    workload.finish(deadline)
    seconds = time.monotonic() - start
    for node in cluster.nodes:
        nodes.watch(node)
    print(f"{count} jobs with seed {seed} took {seconds:.0f} s")
    return report(cluster, workload, nodes)


def report(cluster, workload, nodes):
    left, entries, logs = audit.leftovers(cluster), audit.ledger(cluster), audit.logs(cluster)
    results = [(result, audit.where_saved(cluster, result)) for result in audit.declared_results(entries)]
    assert results, "no job made a result"

    def reported(what):
        return [entry for entry in entries if entry.what == what]

    failed = [job.plan.name for job in workload.jobs if job.should_complete and job.state != "COMPLETED"]
    facts = workload.events + nodes.events
    facts.update(f"jobs {job.state.lower()}" for job in workload.jobs)
    facts.update(f"declared results {outcome}" for _, outcome in results if outcome != "lost")
    facts["jobs that failed though not cancelled or killed"] = len(failed)
    facts["temporary files left in DEST"] = len(audit.temporary_files(cluster))
    _print("What happened", dict(sorted(facts.items())))
    for name in failed[:10]:
        print(f"    {name}: {logs.get(name, '').strip()[-300:]!r}")

    harm = {
        "drained nodes": nodes.drains,
        "live files deleted": sorted(set(map(str, reported("deleted")))) + audit.bystanders_deleted(cluster),
        "declared results lost": [result for result, outcome in results if outcome == "lost"],
        "directories readable by another user": sorted(nodes.exposed),
        "bytes left over": list(left),
        "starts without a directory": reported("homeless")
        + [name for name, log in logs.items() if "the prolog makes it" in log],
        "wrong copies staged in": reported("miscopied"),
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
        print(f"  {name:<48}{count:>8}")


def keep_evidence(cluster):
    directory = public_directory("soak")
    subprocess.run(
        f"cp -a --parents home *.log n?/slurmd.log {directory}", cwd=cluster.dir, shell=True, check=False
    )
    for node in cluster.nodes:
        subprocess.run(["cp", cluster.local(node).parent / "run/syslog", directory / node], check=False)
    print(f"The logs, ledgers and results are in {directory}")


def main():
    parser = argparse.ArgumentParser(prog="tests.soak", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="0 leaves out the counting run")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=60, help="fail if the jobs take longer")
    parser.add_argument("--throughput-jobs", type=int, default=200, help="0 leaves out the comparison")
    parser.add_argument("--keep", action="store_true", help="keep the logs even if no harm was done")
    given, harmless = parser.parse_args(), True
    if given.jobs:
        with Cluster(4, local="xfs", config=_CONFIG) as cluster:
            for node in cluster.nodes:
                Node(cluster, node)  # Gives it a system log.
            harmless = False
            try:
                harmless = soak(cluster, given.jobs, given.seed, given.minutes)
            finally:
                if given.keep or not harmless:
                    keep_evidence(cluster)
    if given.throughput_jobs:
        throughput.compare(given.throughput_jobs)
    return 0 if harmless else 1


if __name__ == "__main__":
    sys.exit(main())

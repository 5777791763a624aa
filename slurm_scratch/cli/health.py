"""The commands that report on a node, a job or the fleet."""

import os
import time
from typing import Annotated

import typer

from slurm_scratch.cli.common import Fleet, Json, User, at_most_one, need_root, print_json
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.text import printable, say, table

app = typer.Typer()

# NHC gives a command 5 s.
_TIMEOUT = 3


@app.command()
def status(
    job_id: Annotated[str | None, typer.Argument(metavar="[JOBID]", help="A job: 12, 12_3 or 12+1.")] = None,
    this_node: Annotated[
        bool, typer.Option("--this-node", help="Inside a job too, show this node rather than the job.")
    ] = False,
    mine: Annotated[bool, typer.Option("--mine", help="Your recent jobs' results, a line each.")] = False,
    fleet: Fleet = False,
    user: User = None,
    as_json: Json = False,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print this node's metrics.")] = False,
) -> None:
    """Show a job's use on each node, or what this node holds.

    With JOBID, from any host: that job's use and last save, or what became of its results.

    Without it, root sees every job and what awaits deletion or rescue. A user sees their own.
    """
    views = {"JOBID": job_id, "--mine": mine, "--fleet": fleet}
    at_most_one({"--json": as_json, "--prometheus": prometheus})
    at_most_one({**views, "--prometheus": prometheus})
    at_most_one({**views, "--this-node": this_node})
    at_most_one({"--user": user, "--prometheus": prometheus})
    if user is not None:
        need_root("status --user")
    if job_id is not None:
        _print_job(job_id, user, as_json=as_json)
    elif mine:
        _print_recent(user, as_json=as_json)
    elif fleet:
        from slurm_scratch.cli.fleet import status as print_fleet

        print_fleet(user, as_json=as_json)
    elif prometheus:
        _print_metrics()
    else:
        _print_nodes(user, this_node=this_node, as_json=as_json)


def _print_nodes(user: str | None, *, this_node: bool, as_json: bool) -> None:
    from slurm_scratch import config
    from slurm_scratch.admin.status import status, status_report
    from slurm_scratch.slurm import slurm_config
    from slurm_scratch.slurm.job import current_job

    settings, job = config.load(), None if this_node else current_job()
    nodes = status.of_job(settings, job) if job else [status.of_this_node(settings)]
    for node in nodes:
        node["jobs"] = [found for found in node["jobs"] if user in (None, found["user"])]
        node["parked"] = [item for item in node["parked"] if user in (None, item["user"])]
    jobs = [found for node in nodes for found in node["jobs"]]
    # With no slurm.conf, squeue would go looking for a controller in DNS.
    names = status.job_names({found["job"] for found in jobs}) if jobs and slurm_config.find() else {}
    for found in jobs:
        found["name"] = names.get(found["job"])
    if as_json:
        print_json({"nodes": nodes})
    else:
        print(status_report.as_text(nodes, time.time()))


def _print_job(job_id: str, user: str | None, *, as_json: bool) -> None:
    from slurm_scratch.admin.status import job_report, job_status, status_report
    from slurm_scratch.slurm import ids

    if os.geteuid() == 0:
        from slurm_scratch.admin.status import any_job

        found = any_job.of_id(job_id, user)
    else:
        found = job_status.of_id(job_id)
    jobs, now = found["jobs"], time.time()
    # A few tasks that are asked for by name are shown in full.
    is_summed = len(jobs) > (job_status.MOST_ASKED if ids.parse(job_id).tasks else 1)
    if as_json:
        print_json(found)
    else:
        text = job_report.array_text(jobs, now) if is_summed else job_report.as_text(jobs, now)
        print("\n\n".join(filter(None, [text, status_report.parked_text(found.get("parked", []), now)])))
    for warning in found["warnings"]:
        say(warning)


def _print_recent(user: str | None, *, as_json: bool) -> None:
    from slurm_scratch.admin import as_user
    from slurm_scratch.admin.status import recent

    if user is None:
        jobs, warnings = recent.jobs()
    else:
        jobs, warnings = as_user.call_by_name(user, recent.jobs)
    if as_json:
        print_json({"jobs": jobs, "warnings": warnings})
    elif jobs:
        print(recent.as_text(jobs))
    else:
        say("no results are on record", "`scratch run` records those of --out and --here, for 30 days")
    for warning in warnings:
        say(warning)


def _print_metrics() -> None:
    from slurm_scratch.admin.check import backing, check, metrics
    from slurm_scratch.admin.status import status
    from slurm_scratch.slurm.job import node_name

    need_root("status --prometheus")
    settings, faults = check.prepare()
    node = status.of_this_node(settings)
    faults += check.faults(settings, node_name(), _TIMEOUT)
    usage = None if node["problem"] else metrics.last_day(settings)
    print(metrics.render(node, faults, usage, backing.of(settings).kind), end="")


@app.command()
def report(
    since: Annotated[str, typer.Option(metavar="WHEN", help="A date, or how long ago.")] = "30d",
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="The same; by default, now.")] = None,
    fleet: Fleet = False,
    user: User = None,
    as_json: Json = False,
) -> None:
    """Show who used how much scratch, and what it saved."""
    from slurm_scratch import config, readiness
    from slurm_scratch.admin.report import usage_report
    from slurm_scratch.jobs import site
    from slurm_scratch.units import format_date

    start = usage_report.moment(since, "--since")
    end = time.time() if until is None else usage_report.moment(until, "--until")
    if start > end:
        raise UsageError("--since is later than " + ("now" if until is None else "--until"))
    if fleet:
        from slurm_scratch.cli.fleet import use_by_user

        users, start, end = use_by_user(start, end)
    else:
        need_root("report")
        settings = config.load()
        if refusal := readiness.refusal(settings):
            raise ScratchError(f"{refusal}, and the usage log is on it", "run `scratch check`")
        users = usage_report.by_user(settings.root, start, end)
    users = [use for use in users if user in (None, use["user"])]
    if as_json:
        period = {"node": None if fleet else site.node(), "since": start, "until": end}
        print_json({**period, "users": users, "total": usage_report.total(users)})
        return
    when = f"from {format_date(start)} to {format_date(end)}"
    say(f"{'jobs that' if users else 'no job'} ended {'in the cluster' if fleet else 'on this node'} {when}")
    if users:
        print(usage_report.as_text(users))


@app.command()
def check(
    critical: Annotated[
        bool, typer.Option("--critical", help="Report only faults that should keep jobs away; for NHC.")
    ] = False,
    drain: Annotated[
        bool,
        typer.Option("--drain", help="Drain the node for a critical fault, and undo that once it is gone."),
    ] = False,
    timeout: Annotated[
        int, typer.Option(min=1, max=3600, metavar="SECONDS", help="How long a disk may take to answer.")
    ] = _TIMEOUT,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Judge only this config file; needs no node or root.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --config, show the settings that this host gets.")
    ] = None,
    fleet: Fleet = False,
    as_json: Json = False,
) -> None:
    """Print one line for each fault on this node, with its fix. The status is 1 if there is one."""
    at_most_one({"--config": config, "--fleet": fleet, "--drain": drain})
    at_most_one({"--config": config, "--critical": critical})
    if host is not None and config is None:
        raise UsageError("--host needs --config", "give --config /etc/slurm-scratch/config.yaml")
    if config is not None:
        has_fault = _check_config(config, host, as_json=as_json)
    elif fleet:
        from slurm_scratch.cli.fleet import check as check_fleet

        has_fault = check_fleet(critical=critical, as_json=as_json)
    else:
        has_fault = _check_node(timeout, critical=critical, drain=drain, as_json=as_json)
    if has_fault:
        raise typer.Exit(1)


def _check_node(timeout: int, *, critical: bool, drain: bool, as_json: bool) -> bool:
    from slurm_scratch.admin.check import backing, check
    from slurm_scratch.slurm.job import node_name

    if drain:
        need_root("check --drain")
    settings, faults = check.prepare()
    faults += check.faults(settings, node_name(), timeout)
    if settings.health.textfile and os.geteuid() == 0:
        from slurm_scratch.admin.check import metrics

        faults += metrics.publish(settings, faults, timeout)
    shown = sorted((f for f in faults if f.critical or not critical), key=lambda fault: not fault.critical)
    on = backing.of(settings)
    if as_json:
        print_json({"node": node_name(), "backing": on._asdict(), "faults": shown})
    else:
        print("".join(f"{printable(fault)}\n" for fault in shown), end="", flush=True)
    # Slurm's health check and NHC would log this every few minutes.
    is_worth_saying = on.kind in backing.PLACES or (on.kind == "disk" and os.isatty(2))
    if is_worth_saying and not (critical or drain):
        place = backing.PLACES.get(on.kind, "on a disk apart from the system's")
        say(f"{settings.root} is {place} ({on.filesystem} on {on.source})")
    if os.geteuid():
        say("only root can try a write, read NVMe health and see the trash")
    elif not shown and os.isatty(2):
        say("no faults")
    if drain:
        from slurm_scratch.admin.check.drain import apply

        if done := apply(node_name(), faults):
            say(done)
    return bool(shown)


def _check_config(path: str, host: str | None, *, as_json: bool) -> bool:
    from slurm_scratch.admin.check import config_check

    faults = config_check.faults(path)
    settings = {} if host is None else config_check.applying(path, host)
    if as_json:
        applying = {key: setting._asdict() for key, setting in settings.items()}
        print_json({"file": path, "faults": faults, **({} if host is None else {"settings": applying})})
        return bool(faults)
    for fault in faults:
        print(printable(f"{fault.message}; fix: {fault.fix}"))
    if settings:
        rows = [
            [key, config_check.as_written(key, value), origin] for key, (value, origin) in settings.items()
        ]
        print(table(["SETTING", "VALUE", "FROM"], rows))
    if host is not None:
        say(f"{host} has the default for every {'other ' if settings else ''}setting")
    elif not faults and os.isatty(2):
        say("no faults")
    return bool(faults)


@app.command("slurm-conf")
def slurm_conf(
    slurmd: Annotated[
        bool, typer.Option("--slurmd", help="Print only the value for `slurmd --conf`.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the slurm.conf lines for this node's hardware."""
    from slurm_scratch import config
    from slurm_scratch.admin.install import resources
    from slurm_scratch.jobs import site

    offer = resources.offer(config.load(), site.node())
    if as_json:
        print_json(offer)
    else:
        print(offer.node_words if slurmd else offer.lines)

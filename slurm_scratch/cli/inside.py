"""The commands that reach a job from the login host."""

from typing import Annotated

import typer

from slurm_scratch.cli.common import Json, at_most_one, print_json
from slurm_scratch.text import counted, say

app = typer.Typer()

JobId = Annotated[str, typer.Argument(metavar="JOBID", help="As squeue prints it: 12, 12_3 or 12+1.")]
Nodes = Annotated[str | None, typer.Option("--nodelist", "-w", metavar="NODES", help="Only these nodes.")]
_RELATIVE = "relative to the job's scratch, or to its --here directory."


@app.command()
def ls(
    job: JobId,
    path: Annotated[str, typer.Argument(metavar="[PATH]", help=f"A path or a pattern, {_RELATIVE}")] = ".",
    *,
    nodes: Nodes = None,
    as_json: Json = False,
) -> None:
    """List what a running job has in its scratch."""
    from slurm_scratch.staging.inside import ls, visit

    with visit.Visit(visit.running_job(job, nodes)) as inside:
        listing = ls.listing(inside, path)
        if as_json:
            print_json(listing)
        elif listing["entries"]:
            print(ls.as_table(listing["entries"]))
        if omitted := listing["omitted"]:
            say(f"{counted(omitted, 'more name')} not shown", "narrow it with a pattern, such as 'out/a*'")
        inside.require_all()


@app.command()
def tail(
    job: JobId,
    path: Annotated[str, typer.Argument(metavar="PATH", help=f"A file, {_RELATIVE}")],
    *,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", metavar="N", min=0, help="So many lines.")] = 10,
    nodes: Nodes = None,
) -> None:
    """Print the end of a file in a running job's scratch."""
    from slurm_scratch.staging.inside import tail, visit

    with visit.Visit(visit.running_job(job, nodes)) as inside:
        if not tail.Tail(inside, path).show(lines, follow):
            raise typer.Exit(1)


@app.command()
def save(job: JobId, *, as_json: Json = False) -> None:
    """Have a job's `run` save now, and wait for that."""
    from slurm_scratch.staging.inside import save, visit
    from slurm_scratch.units import format_size

    with visit.Visit(visit.running_job(job)) as inside:
        answers = save.save_now(inside)
    if as_json:
        outputs = [output._asdict() for answer in answers for output in answer.outputs]
        print_json({"outputs": outputs, "failures": [answer.failure for answer in answers if answer.failure]})
    for answer in answers:
        for output in answer.outputs:
            amount = f"{counted(output.files, 'file')}, {format_size(output.bytes)}"
            note = "" if answer.has_changed else ": nothing had changed"
            say(f"saved {output.path} ({amount}) to {output.dest}{note}")
        if answer.failure:
            say(answer.failure, answer.hint)
    if any(answer.failure for answer in answers):
        raise typer.Exit(1)
    inside.require_all()


@app.command()
def rescue(
    job: JobId,
    *,
    to: Annotated[
        str | None, typer.Option(metavar="DEST", help="Send them to this directory instead.")
    ] = None,
    nodes: Nodes = None,
    this_node: Annotated[
        bool, typer.Option("--this-node", help="Copy this node's now, with your own credentials.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Have a job's parked results tried again now."""
    from slurm_scratch.admin import own_rescue, retry
    from slurm_scratch.slurm import ids

    if this_node:
        for option, value in {"--to": to, "--nodelist": nodes, "--json": as_json}.items():
            at_most_one({"--this-node": True, option: value})
        number = ids.parse(job).number
        own_rescue.rescue(number)
        say(f"rescued this node's results of job {number}")
        return
    asked = retry.ask(job, to, nodes)
    if as_json:
        print_json(asked)
    for each in asked:
        node, hint = each["node"], f"`scratch status {job.strip()}` shows how that goes"
        if each["state"] == "now":
            say(f"{node} is trying again", hint)
        elif each["state"] == "later":
            say(f"{node} cannot be asked now, and goes on with its regular tries: {each['reason']}", hint)
        else:
            say(f"{node} cannot be asked: {each['reason']}")
    if any(each["state"] != "now" for each in asked):
        raise typer.Exit(1)

"""`scratch cache`."""

import os
import time

import typer

from slurm_scratch.cli.common import Json, print_json
from slurm_scratch.text import counted, say, table

app = typer.Typer()
_cache = typer.Typer(no_args_is_help=True, help="List or clear your cached data sets on this node.")
app.add_typer(_cache, name="cache")


@_cache.command("list")
def list_entries(as_json: Json = False) -> None:
    """Show your cached data sets on this node, or for root everyone's."""
    from slurm_scratch import cachedir, config
    from slurm_scratch.slurm.job import user_name
    from slurm_scratch.units import format_duration, format_size

    everyone = os.geteuid() == 0
    found = cachedir.entries(config.load().root, None if everyone else user_name())
    entries = [entry for entry in found if entry.whole][::-1]
    if as_json:
        rows = [
            {
                "user": e.user,
                "source": e.source,
                "files": e.files,
                "bytes": e.size,
                "last_used": e.last_used,
                "jobs": e.jobs,
            }
            for e in entries
        ]
        print_json(rows)
    elif entries:
        now = time.time()
        cells = [
            [
                *[e.user] * everyone,
                e.source,
                f"{e.files:,}",
                format_size(e.size),
                f"{format_duration(max(0, now - e.last_used))} ago",
                " ".join(e.jobs),
            ]
            for e in entries
        ]
        print(table([*["USER"] * everyone, "SOURCE", "FILES", "SIZE", "LAST USED", "JOBS"], cells))
    else:
        say("nothing is cached on this node" if everyone else "you have nothing cached on this node")


@_cache.command()
def clear() -> None:
    """Delete those of your own that no running job uses."""
    from slurm_scratch import config
    from slurm_scratch.slurm.job import user_name
    from slurm_scratch.staging.stage_in import cache
    from slurm_scratch.units import format_size

    removed, kept = cache.clear(config.load().root, user_name())
    say(f"removed {counted(len(removed), 'data set')}, {format_size(sum(entry.size for entry in removed))}")
    for entry in kept:
        why = "a later version wrote it" if entry.newer else "a job is using it"
        say(f"kept {entry.source or entry.key}: {why}")

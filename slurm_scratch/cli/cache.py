"""`scratch cache`."""

import os
import time
from typing import TYPE_CHECKING, Annotated

import typer

from slurm_scratch.cli.common import Fleet, Json, User, at_most_one, need_root, print_json
from slurm_scratch.errors import ScratchError
from slurm_scratch.text import counted, say

if TYPE_CHECKING:
    from slurm_scratch.cachedir import CacheEntry

app = typer.Typer()
_cache = typer.Typer(no_args_is_help=True, help="List or clear your cached data sets on this node.")
app.add_typer(_cache, name="cache")

_CLEAR_TIMEOUT = 3600


@_cache.command("list")
def list_entries(fleet: Fleet = False, user: User = None, as_json: Json = False) -> None:
    """Show your cached data sets on this node, or for root everyone's."""
    from slurm_scratch import cachedir, config
    from slurm_scratch.admin.status import status, status_report
    from slurm_scratch.slurm.job import user_name

    is_root = os.geteuid() == 0
    if fleet:
        from slurm_scratch.cli.fleet import cache_entries

        rows = cache_entries(user)
    else:
        if user is not None:
            need_root("cache list --user")
        found = cachedir.entries(config.load().root, None if is_root else user_name())
        rows = [status.cache_row(e) for e in reversed(found) if e.whole and user in (None, e.user)]
    if as_json:
        print_json(rows)
    elif rows:
        print(status_report.cache_text(rows, time.time(), with_users=is_root))
    else:
        what = "you have nothing" if not is_root else f"{user} has nothing" if user else "nothing is"
        say(f"{what} cached on {'any' if fleet else 'this'} node")


@_cache.command()
def clear(
    user: User = None,
    everyone: Annotated[bool, typer.Option("--all", help="Every user's; for root.")] = False,
) -> None:
    """Delete those of your own that no running job uses."""
    from functools import partial

    from slurm_scratch import cachedir, config
    from slurm_scratch.admin import as_user
    from slurm_scratch.slurm.job import user_name
    from slurm_scratch.staging.stage_in import cache

    at_most_one({"--user": user, "--all": everyone})
    root = config.load().root
    if user is None and not everyone:
        _say_cleared("", *cache.clear(root, user_name()))
        return
    need_root("cache clear " + ("--all" if everyone else "--user"))
    names = sorted({entry.user for entry in cachedir.entries(root) if everyone or entry.user == user})
    if not names:
        say("nothing is cached on this node" if everyone else f"{user} has nothing cached on this node")
    has_failed = False
    for name in names:
        # The directory says whose it is, even once the account has been deleted.
        owner = os.lstat(cachedir.user_cache(root, name))
        work = partial(cache.clear, root, name)
        try:
            _say_cleared(f"{name}: ", *as_user.call(name, owner.st_uid, owner.st_gid, work, _CLEAR_TIMEOUT))
        except ScratchError as error:
            say(f"{name}: {error}", error.hint)
            has_failed = True
    if has_failed:
        raise typer.Exit(1)


def _say_cleared(whose: str, removed: list["CacheEntry"], kept: list["CacheEntry"]) -> None:
    from slurm_scratch.units import format_size

    size = format_size(sum(entry.size for entry in removed))
    say(f"{whose}removed {counted(len(removed), 'data set')}, {size}")
    for entry in kept:
        why = "a later version wrote it" if entry.newer else "a job is using it"
        say(f"{whose}kept {entry.source or entry.key}: {why}")

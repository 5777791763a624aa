"""Lets root run a user's own command for them, so that root opens none of their files."""

import os
import pwd
from collections.abc import Callable
from typing import TypeVar

from slurm_scratch.admin import deadline
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm.job import client_env

T = TypeVar("T")
# More than all the steps of any `status` may take.
_STATUS_TIMEOUT = 150


def call_by_name(user: str, work: Callable[[], T]) -> T:
    """Run `work` as `user`, which is a name or a uid."""
    try:
        account = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, ValueError, OverflowError):
        raise UsageError(f"this host has no user '{user}'") from None
    return call(account.pw_name, account.pw_uid, account.pw_gid, work, _STATUS_TIMEOUT)


def call(name: str, uid: int, gid: int, work: Callable[[], T], timeout: float) -> T:
    """Run `work` as that user, in a process of its own."""

    def become_and_work() -> T:
        # The user can trace any program that `work` starts, so none gets root's terminal or variables.
        os.setsid()
        env = client_env()
        os.environ.clear()
        os.environ.update(env)
        os.chdir("/")
        os.setgroups(os.getgrouplist(name, gid))
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        return work()

    result = deadline.call(f"user-{uid}", become_and_work, timeout)
    if isinstance(result, ScratchError):
        raise result
    return result

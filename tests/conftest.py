"""Leaves out the tests that this machine cannot run, and says which. Under CI they fail instead."""

import os
import shutil
import signal

import pytest

from slurm_scratch.process import SYSTEM_PATH
from slurm_scratch.staging.run import journal


def pytest_configure():
    """`nohup` and `&` ignore these. Children would inherit that, but they do not inherit a handler."""
    for number, handler in (signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, lambda *_: None):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, handler)


def _lacks(requirement):
    if requirement == "root":
        return os.geteuid() != 0
    return not shutil.which(requirement, path=f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}")


def pytest_runtest_setup(item):
    missing = [need for mark in item.iter_markers("needs") for need in mark.args if _lacks(need)]
    if missing:
        reason = f"needs {', '.join(dict.fromkeys(missing))}; `sudo make test` runs it"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@pytest.fixture(autouse=True, scope="session")
def no_home():
    """Jobs that are played in this process, or a fork of it, leave nothing in the developer's journal."""
    journal.home = lambda: os.devnull


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    """Tests may be started from inside a job, and must not act on it."""
    for name in list(os.environ):
        if name.startswith(("SLURM", "SCRATCH_", "AWS_")) or name == "LOCAL_SCRATCH":
            monkeypatch.delenv(name)

"""The system log."""

import syslog

from slurm_scratch.text import printable


def log(message: str, *, warning: bool = False) -> None:
    syslog.openlog("slurm-scratch", syslog.LOG_PID, syslog.LOG_DAEMON)
    syslog.syslog(syslog.LOG_WARNING if warning else syslog.LOG_INFO, printable(message))

"""What only a hook knows of the site's Slurm, kept for the sweep, which systemd or cron may start."""

import os

from slurm_scratch.jobs import places
from slurm_scratch.lean import Mapping, dumps, loads, suppress

# The reason is the only record of who drained a node, and it survives a reboot or a new image.
OUR_DRAIN = "scratch check: "
_VARIABLES = ("SLURMD_NODENAME", "SLURM_CONF")


def remember(env: Mapping[str, str]) -> None:
    known = {name: env[name] for name in _VARIABLES if env.get(name)}
    if not known.items() <= (before := _recall()).items():
        places.write(f"{places.RUN}/site", dumps({**known, "PATH": _slurm_bin() or before.get("PATH", "")}))


def node() -> str:
    return _recall().get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]


def has_nss_slurm() -> bool:
    for line in (places.read("/etc/nsswitch.conf") or "").splitlines():
        database, _, sources = line.partition("#")[0].partition(":")
        if database.strip() in ("group", "initgroups") and "slurm" in sources.split():
            return True
    return False


def client_env() -> dict[str, str]:
    """The variables for Slurm's commands."""
    from slurm_scratch.slurm import job

    known = _recall()
    path = ":".join(filter(None, [known.get("PATH"), os.environ.get("PATH"), _beside_conf()]))
    return job.client_env({**os.environ, **known, "PATH": path})


def _beside_conf() -> str:
    """After a crash no hook has run yet. A Slurm with a prefix of its own has PREFIX/etc/slurm.conf."""
    from slurm_scratch.slurm import slurm_config

    prefix, found, _ = (slurm_config.find(env={}) or "").partition("/etc/slurm.conf")
    return f"{prefix}/bin" if found else ""


def note_missed_epilog(job: str, started: float) -> None:
    """Keep the fact for `scratch check`, since the sweep is about to remove the record that shows it."""
    with suppress(OSError):  # A full /run must not stop the sweep.
        places.write(f"{places.RUN}/missed-epilog", f"{job} {started}")


def missed_epilogs(since: float) -> set[str]:
    """The last job that ended with no epilog, if it started after `since`."""
    job, _, started = (places.read(f"{places.RUN}/missed-epilog") or "").partition(" ")
    return {job} if job and float(started) > since else set()


def _recall() -> dict[str, str]:
    """What `remember` kept, which is nothing until the first hook after a boot."""
    known: dict[str, str] = loads(places.read(f"{places.RUN}/site") or "{}")
    return known


def _slurm_bin() -> str:
    """Hooks get no PATH, but Slurm's commands lie beside the daemon that started them."""
    process = os.getppid()
    with suppress(OSError, IndexError):
        while process > 1:
            directory, program = os.path.split(os.readlink(f"/proc/{process}/exe"))
            if program.startswith(("slurmd", "slurmstepd")) and os.stat(f"/proc/{process}").st_uid == 0:
                return f"{os.path.dirname(directory)}/bin"
            process = int((places.read(f"/proc/{process}/stat") or "").rpartition(")")[2].split()[1])
    return ""

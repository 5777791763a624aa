"""The job that this process belongs to, as its environment describes it."""

import contextlib
import os
import pwd
import re
from collections.abc import Mapping
from dataclasses import dataclass

from slurm_scratch import proc_stat, process
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist

_SLINGSHOT = "/sys/class/cxi"
_FIRST_WITH_NO_VNI = (23, 2, 4)
# After `salloc -M`, srun needs SLURM_WORKING_CLUSTER. SLURM_SACK_SOCKET is for auth/slurm.
_CLIENT_VARIABLES = (
    "LD_LIBRARY_PATH",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_WORKING_CLUSTER",
    "SLURM_SACK_SOCKET",
)


@dataclass(frozen=True)
class Job:
    id: str
    # The nodes of each component. Only a heterogeneous job has more than one.
    groups: tuple[tuple[str, ...], ...]
    # Whether the job may have more nodes than these.
    is_part: bool = False

    @property
    def nodes(self) -> list[str]:
        """Each node once, although components may share one."""
        return list(dict.fromkeys(node for group in self.groups for node in group))


def job_id(env: Mapping[str, str] = os.environ) -> str | None:
    """The id that names the job's directory: for a heterogeneous job, its leader's."""
    found = env.get("SLURM_JOB_ID")
    if found and not re.fullmatch(r"[0-9]{1,10}", found):
        raise ScratchError(f"SLURM_JOB_ID is '{found}', which is not a job id")
    return found or None


def current_job(env: Mapping[str, str] = os.environ) -> Job | None:
    if not (found := job_id(env)):
        return None
    # A job submitted from a heterogeneous job inherits these variables, with its parent's id.
    if env.get("SLURM_HET_SIZE", "").isdecimal() and env.get("SLURM_JOB_ID_HET_GROUP_0", found) == found:
        lists = [env.get(f"SLURM_JOB_NODELIST_HET_GROUP_{g}") for g in range(int(env["SLURM_HET_SIZE"]))]
    else:
        lists = [env.get("SLURM_JOB_NODELIST")]
    if not lists or not all(lists):  # pam_slurm_adopt sets only the job's id.
        lists = [*ask_slurm("squeue", "--noheader", f"--jobs={found}", "--format=%N", timeout=30).split()]
        if not lists:
            raise ScratchError(f"job {found} has no nodes", "run this inside a running job")
    return Job(found, tuple(tuple(hostlist.expand(nodes or "")) for nodes in lists))


def ranks_group() -> str:
    """Names the ranks that were started together with this process; empty if it is not one of several."""
    env = os.environ

    def is_several(name: str) -> bool:
        return env.get(name, "").isdecimal() and int(env[name]) > 1

    # Open MPI's mpirun starts the ranks on its own node outside any step.
    if is_several("SLURM_STEP_NUM_TASKS") and "OMPI_COMM_WORLD_SIZE" not in env and not _is_in_script(env):
        return f"step {env.get('SLURM_STEP_ID')}"
    return "mpirun" if is_several("OMPI_COMM_WORLD_SIZE") or is_several("PMI_SIZE") else ""


def head_start(nodes: int) -> float:
    """In a step, the first node's ranks are likely to ask for the same. Seconds to let them go first."""
    is_first_node = os.environ.get("SLURM_NODEID", "0") == "0"
    return 0 if is_first_node else min(5.0, 1 + nodes / 100)


def _is_in_script(env: Mapping[str, str]) -> bool:
    """A job that was submitted from a step inherits its variables, so this goes by slurmstepd's title."""
    task = env.get("SLURM_TASK_PID")
    with contextlib.suppress(OSError, IndexError):
        parent = proc_stat.read(f"/proc/{task}").parent
        with open(f"/proc/{parent}/cmdline", "rb") as title:
            return b".batch" in title.read()
    return False


def client_env(env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """All that Slurm's commands need. They would read some ninety other variables as options."""
    kept = {name: env[name] for name in _CLIENT_VARIABLES if name in env}
    return {"PATH": ":".join(filter(None, [env.get("PATH"), process.SYSTEM_PATH])), **kept}


def ask_slurm(*command: str, timeout: float = 15) -> str:
    """The output of one of Slurm's commands."""
    return process.run(command, timeout=timeout, env=client_env()).stdout


def squeue_rows(job: int | str, fields: str, *options: str) -> list[list[str]]:
    """The id of an array or of a heterogeneous job also selects its other members."""
    shown = ",".join(f"{name}:|" for name in fields.split())
    squeue = "squeue", "--noheader", "--all", "--local", "--states=all", *options, f"--jobs={job}"
    rows = (line.split("|")[:-1] for line in ask_slurm(*squeue, f"--Format={shown}").splitlines())
    return [row for row in rows if len(row) == len(fields.split())]


def slurm_version(program: str) -> tuple[int, ...] | None:
    """The release of one of Slurm's programs, such as (24, 11, 5), or None if it does not say."""
    try:
        said = ask_slurm(program, "-V", timeout=2)
    except ScratchError:
        return None
    found = re.search(r"([0-9]+)\.([0-9]+)\.([0-9]+)", said)
    return tuple(map(int, found.groups())) if found else None


def step_network() -> str:
    """The --network for our steps. On Slingshot, each would take one of the NIC's few services.

    Other switch plugins ignore the value, but Slingshot's refuses it in releases that do not know it.
    """
    is_old = os.path.isdir(_SLINGSHOT) and (slurm_version("srun") or ()) < _FIRST_WITH_NO_VNI
    return "" if is_old else "no_vni"


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container, or a node that cannot reach the directory service.
        return os.environ.get("SLURM_JOB_USER") or os.environ.get("USER") or str(os.getuid())

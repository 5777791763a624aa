"""What one sweep asks Slurm. Each question goes once for each node or user, and only if it is needed."""

import contextlib

from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import site
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.jobs.records import Record
from slurm_scratch.slurm import queue

_SQUEUE_TIMEOUT = 20


class Controller:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._jobs: dict[str, dict[str, int] | None] = {}
        self._restarts: dict[str, dict[str, int]] = {}

    def jobs_on(self, node: str) -> dict[str, int] | None:
        """The uid of each job on the node, or None if Slurm does not answer."""
        if node not in self._jobs:
            try:
                self._jobs[node] = queue.jobs_on(node, site.client_env(), _SQUEUE_TIMEOUT)
            except ScratchError as error:
                self._jobs[node] = None
                self._report.add(Outcome("trash", f"what ended jobs left on {node}", "", str(error)))
        return self._jobs[node]

    def lacks(self, record: Record) -> bool:
        """Whether Slurm answers that the job is not on its node."""
        jobs = self.jobs_on(record.node)
        return jobs is not None and jobs.keys().isdisjoint(record.ids)

    def has_restarted(self, record: Record) -> bool:
        """Whether Slurm answers that a later attempt is running on the same node."""
        if (node := record.node) not in self._restarts:
            self._restarts[node] = {}
            with contextlib.suppress(ScratchError):
                self._restarts[node] = queue.restarts_on(node, site.client_env(), _SQUEUE_TIMEOUT)
        return any(self._restarts[node].get(job, 0) > record.attempt for job in record.ids)

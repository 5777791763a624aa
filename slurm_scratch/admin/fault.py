"""What `scratch check` finds."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "mount",
    "write",
    "space",
    "modes",
    "disk",
    "array",
    "nvme",
    "idle",
    "stuck",
    "config",
    "slurm",
    "report",
    "check",
]
# A finding, and what to do about it.
Advice = tuple[str, str | None]


@dataclass(frozen=True)
class Fault:
    kind: Kind
    message: str
    fix: str
    # Whether the node should take no new job. A fault that a user can cause with no harm to other jobs
    # is not critical, nor is one that every node would report at once.
    critical: bool = True

    @staticmethod
    def warning(kind: Kind, message: str, fix: str) -> "Fault":
        return Fault(kind, message, fix, critical=False)

    @property
    def severity(self) -> str:
        return "critical" if self.critical else "warning"

    def __str__(self) -> str:
        return f"{self.severity}: {self.message}; fix: {self.fix}"

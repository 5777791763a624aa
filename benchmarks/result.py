"""One benchmark figure: ours as a ratio to a peer that was measured in the same run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    work: str
    ours: float
    peer_name: str
    peer: float
    # The most that ours / peer may be. None where the peer is only there for comparison.
    target: float | None = None
    unit: str = "s"

    @property
    def ratio(self):
        return self.ours / self.peer

    @property
    def missed(self):
        return self.target is not None and self.ratio > self.target

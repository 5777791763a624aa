"""What each job does, and what is done to it. The seed fixes this; the timing is the machine's."""

import random
from dataclasses import dataclass

from tests.rigs.cluster import USERS

MESSES = ("none", "closed", "deep", "many", "names", "links", "special", "open", "stray", "writer")
FATES = {"none": 50, "cancel": 15, "requeue": 10, "kill agent": 10, "kill caller": 5, "kill both": 10}


@dataclass(frozen=True)
class Planned:
    name: str
    user: str
    nodes: int
    kind: str
    mess: str = "none"
    seconds: float = 0
    staging: tuple[str, ...] = ()
    fate: str = "none"
    # The fate strikes this long after the job has started or, if `at_work`, after its tasks have.
    delay: float = 0
    at_work: bool = False

    def arguments(self):
        return [self.kind, self.name, self.mess, f"{self.seconds:.1f}", *self.staging]


def short_jobs(count, seed):
    rng = random.Random(seed)
    for number in range(count):
        fate = rng.choices(list(FATES), list(FATES.values()))[0]
        yield Planned(
            name=f"job{number}",
            user=rng.choice(list(USERS)),
            nodes=rng.choices([1, 2, 4], [6, 3, 1])[0],
            kind=rng.choices(["run", "periodic", "stage"], [5, 2, 3])[0],
            mess=rng.choice(MESSES),
            seconds=rng.uniform(0, 1) if fate == "none" else rng.uniform(1, 3),
            staging=rng.choices([(), ("--cache",), ("--via=sbcast",)], [6, 3, 1])[0],
            fate=fate,
            delay=rng.uniform(0, 2.5),
            at_work=rng.random() < 0.7,
        )


def residents(nodes):
    """One user's files are live on every node throughout. The others come and go, and so leave strays."""
    return [Planned("resident", "alice", nodes, "resident", staging=("--cache",))]

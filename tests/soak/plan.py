"""What each job does, and what is done to it. The seed fixes this; the timing is the machine's."""

import dataclasses
import itertools
import random
from dataclasses import dataclass

from tests.rigs.cluster import USERS
from tests.soak import storage

MESSES = ("none", "closed", "deep", "many", "names", "links", "special", "open", "stray", "writer")
FATES = {"none": 50, "cancel": 15, "requeue": 10, "kill agent": 10, "kill caller": 5, "kill both": 10}
KINDS = {"run": 3, "periodic": 1, "stage": 2, "here": 2, "train": 4}
# A training job that does not complete is submitted again, up to so many jobs in all.
_TRIES = 4
ARCHIVE = "all.tar.zst"
# Its members share cache entries. The third user is not one.
GROUP, MEMBERS = "lab", ("alice", "bob")
_STAGING = {
    (): 5,
    ("--cache",): 2,
    ("--cache", f"--group={GROUP}"): 2,
    ("--via=sbcast",): 1,
    ("--background",): 3,
}


@dataclass(frozen=True)
class Planned:
    name: str
    user: str
    nodes: int
    kind: str
    mess: str = "none"
    seconds: float = 0
    options: tuple[str, ...] = ()
    # Whether DEST is on the filesystem that fills and stalls.
    on_project: bool = False
    is_archive: bool = False
    only_on: str = ""
    # What it asks for with --gres, if anything.
    size: int = 0
    tries: int = 1
    fate: str = "none"
    # The fate strikes this long after the job has started or, if `at_work`, after its tasks have.
    delay: float = 0
    at_work: bool = False

    @property
    def directory(self):
        """DEST, or the directory that holds it if it is an archive."""
        top = f"{storage.MOUNT}/{self.user}" if self.on_project else f"/home/{self.user}/results"
        return f"{top}/{self.name}"

    @property
    def dest(self):
        return f"{self.directory}/{ARCHIVE}" if self.is_archive else self.directory

    def arguments(self):
        return [self.kind, self.name, self.dest, self.mess, f"{self.seconds:.1f}", *self.options]

    def sequel(self):
        """The job that carries on from this one, if any."""
        if self.kind != "train" or self.tries == _TRIES:
            return None
        rng = random.Random(repr(self))
        fate = _fate(rng) if self.tries < _TRIES - 1 else "none"
        seconds = 1 if fate == "none" else 4
        return dataclasses.replace(
            self, tries=self.tries + 1, fate=fate, seconds=seconds, delay=rng.uniform(0, 3)
        )


def _fate(rng):
    return rng.choices(list(FATES), list(FATES.values()))[0]


def _can_stage(job):
    if "--background" in job.options:
        return job.kind != "stage"
    return job.user in MEMBERS or f"--group={GROUP}" not in job.options


def _for_first_release(job):
    """It has no --here and no archives, and few of the options."""
    options = tuple(option for option in job.options if option in ("--cache", "--via=sbcast"))
    return dataclasses.replace(job, kind=job.kind.replace("here", "run"), options=options, is_archive=False)


def short_jobs(seed, first_release=False):
    """Without end."""
    rng = random.Random(seed)
    for number in itertools.count():
        fate, kind = _fate(rng), rng.choices(list(KINDS), list(KINDS.values()))[0]
        job = Planned(
            name=f"job{number}",
            user=rng.choice(list(USERS)),
            nodes=rng.choices([1, 2, 4], [6, 3, 1])[0],
            kind=kind,
            mess=rng.choice(MESSES),
            seconds=rng.uniform(0, 1) if fate == "none" else rng.uniform(1, 3),
            options=rng.choices(list(_STAGING), list(_STAGING.values()))[0],
            is_archive=kind != "here" and rng.random() < 0.3,
            on_project=rng.random() < 0.4,
            fate=fate,
            delay=rng.uniform(0, 2.5),
            at_work=rng.random() < 0.7,
        )
        if not _can_stage(job):
            job = dataclasses.replace(job, options=())
        if kind == "here":
            options, mess = rng.choice([(), ("--every=1s",)]), rng.choice(["none", "rival"])
            job = dataclasses.replace(job, options=options, mess=mess)
        elif kind == "train":
            options = rng.choice([(), ("--no-mirror",), ("--requeue",)])
            job = dataclasses.replace(
                job,
                nodes=rng.choices([1, 2, 3], [1, 7, 2])[0],
                options=options,
                # Only a job that is stopped has anything to resume. One with --requeue stops itself.
                fate=_fate(rng) if fate == "none" and "--requeue" not in options else fate,
                seconds=rng.uniform(4, 7),
                delay=rng.uniform(0.5, 6),
                at_work=True,
            )
        if kind in ("run", "periodic") and not job.is_archive and rng.random() < 0.25:
            job = dataclasses.replace(job, mess="rival")
        if job.on_project and rng.random() < 0.3:
            job = dataclasses.replace(job, fate="kill saving")
        yield _for_first_release(job) if first_release else job


def with_quotas(seed):
    """For one slow node. Most of these use up their space or their inodes once they have some results."""
    rng = random.Random(seed)
    for job in (job for job in short_jobs(seed) if job.kind != "train"):
        mess = rng.choice(["full", "full", "inodes", job.mess])
        fate = job.fate.replace("kill saving", "kill both")
        yield dataclasses.replace(
            job,
            nodes=1,
            on_project=False,
            size=rng.randint(6, 24),
            mess=mess,
            fate=fate,
            seconds=3 * job.seconds,
            delay=3 * job.delay,
            at_work=True,
        )


def residents(nodes, first_release=False):
    """One user's files are live on every node throughout. The others come and go, and so leave strays.

    Every other one keeps an entry in the cache that the group can find."""
    shared = () if first_release else (f"--group={GROUP}",)
    return [
        Planned(f"resident-{node}", "alice", 1, "resident", options=("--cache", *more), only_on=node)
        for node, more in zip(nodes, itertools.cycle([shared, ()]))
    ]

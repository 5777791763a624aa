"""The rule: a job leaves what it would have in place, and resumes from a state that it really had.

Hypothesis draws a series of jobs. Each changes files at random, and then exits, fails or is killed. The same
steps are done in a plain directory, which says what DEST and each resume must hold.

    RULE_EXAMPLES=200 RULE_SEED=2 pytest --timeout=0 tests/unit/test_save_rule.py

That tries more series than `make test` does, and shrinks one that fails.
"""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

from tests.rigs import steps, trees
from tests.rigs.site import NEEDS, NODES, Site, side_by_side

pytestmark = pytest.mark.needs(*NEEDS)

EXAMPLES, SEED = os.environ.get("RULE_EXAMPLES"), os.environ.get("RULE_SEED", "1")
# Seconds in which --every must have saved a PATH that is at rest.
PATIENCE = 30
KINDS = ["create", "append", "rewrite", "rewrite unseen", "map", "replace", "rename", "swap", "link", "copy"]
KINDS += [
    "symlink",
    "chmod",
    "unlink",
    "mkdir",
    "move directory",
    "chmod directory",
    "remove directory",
    "sleep",
]


class Change(NamedTuple):
    """The numbers choose among the ranks, and among the names that there are when its turn comes."""

    kind: str
    rank: int
    one: int
    other: int


class Job(NamedTuple):
    # Under --every, a save is awaited between the two.
    first: list[Change]
    then: list[Change]
    ending: str
    # For "die saving" and "die rescuing": how many changes to DEST go through first.
    survives: int
    # After a kill: whether the nodes are gone for good, and so can rescue nothing.
    loses_nodes: bool
    is_requeued: bool


NUMBERS = st.sampled_from(range(60))
CHANGES = st.lists(
    st.builds(Change, st.sampled_from(KINDS), NUMBERS, NUMBERS, NUMBERS), min_size=5, max_size=12
)
ENDINGS = st.sampled_from(["succeed", "fail", "die", "die saving", "die saving", "die rescuing"])
JOBS = st.builds(Job, CHANGES, CHANGES, ENDINGS, NUMBERS, st.booleans(), st.booleans())


def pick(choices, number):
    return choices[number % len(choices)]


def differences(found, wanted):
    names = sorted(name for name in {*found, *wanted} if found.get(name) != wanted.get(name))
    return "".join(f"\n  {name}: {found.get(name)}, but in place {wanted.get(name)}" for name in names)


class InPlace:
    """The plain directory. `states[n]` is what it held after n steps.

    A node does not see what another writes, so each rank keeps to names that end in its number."""

    def __init__(self, top, ranks):
        self.top, self._ranks = top, ranks
        self.steps, self.states = [], [{}]
        top.mkdir()

    def do(self, rank, *step):
        steps.do(self.top, *step)
        self.steps.append([rank, *step])
        self.states.append(trees.state(self.top))

    def go_back(self, count):
        kept = self.steps[:count]
        shutil.rmtree(self.top)
        self.__init__(self.top, self._ranks)
        for step in kept:
            self.do(*step)

    def begin(self):
        """A PATH that is empty counts as tidied up, so each rank has a file that stays."""
        for rank in range(self._ranks):
            self.do(rank, "mkdir", "common")
            if f"stays-{rank}x" not in self.states[-1]:
                self.do(rank, "create", f"stays-{rank}x")

    def change(self, change):
        rank = change.rank % self._ranks
        for step in self._steps_of(change, rank):
            self.do(rank, *step)

    def _steps_of(self, change, rank):
        own = {name: text for name, text in self.states[-1].items() if name.endswith(f"-{rank}")}
        directories = [name for name, text in own.items() if text.startswith("d")]
        files = [name for name, text in own.items() if text.startswith("-")]
        names = [os.path.join(at, f"{name}-{rank}") for at in ["", "common", *directories] for name in "abcd"]
        free = pick(
            [name for name in names if name not in own] or [f"e{len(self.steps)}-{rank}"], change.other
        )
        text = f"{len(self.steps):03}."
        written = [("create", free), ("append", free, text, pick([1, 2, 1100, 17000], change.one))]
        if change.kind == "sleep":
            return [("sleep", "", pick([0.02, 0.15], change.one))]
        if change.kind == "mkdir" or ("directory" in change.kind and not directories):
            return [("mkdir", free), ("create", f"{free}/a-{rank}"), ("append", f"{free}/a-{rank}", text, 1)]
        if "directory" in change.kind:
            return self._of_directory(change, pick(directories, change.one), free, own)
        if change.kind == "create" or not files:
            return written
        file, others = pick(files, change.one), [name for name in own if name not in directories]
        other = pick([name for name in [*others, free] if name != file], change.other)
        if other in own and os.path.samestat((self.top / file).lstat(), (self.top / other).lstat()):
            other = free  # Renaming one name of a file to another does nothing.
        if change.kind in ("append", "rewrite", "rewrite unseen", "map"):
            is_writable = own[file].startswith("-rw")
            return [*[("chmod", file, 0o644)] * (not is_writable), (change.kind, file, text, 1)]
        return {
            "replace": [*written, ("rename", free, file)],
            "rename": [("rename", file, other)],
            "swap": [("rename", file, free), ("rename", other, file), ("rename", free, other)],
            "link": [("link", file, free)],
            "copy": [("unlink", file), ("create", file), ("append", file, "same", 1)],
            "symlink": [("symlink", free, os.path.relpath(file, os.path.dirname(free) or "."))]
            if os.path.dirname(free) == os.path.dirname(file)
            else [("symlink", free, "nowhere")],
            "chmod": [("chmod", file, pick([0o600, 0o755, 0o444, 0o664, 0o644], change.other))],
            "unlink": [("unlink", pick(others, change.one))],
        }["rename" if change.kind == "swap" and other == free else change.kind]

    def _of_directory(self, change, directory, free, own):
        below = sorted((name for name in own if f"{name}/".startswith(f"{directory}/")), reverse=True)
        if change.kind == "chmod directory":
            return [("chmod", directory, pick([0o700, 0o750, 0o775, 0o755], change.other))]
        if change.kind == "move directory" and not free.startswith(f"{directory}/"):
            return [("rename", directory, free)]
        return [("rmdir" if own[name].startswith("d") else "unlink", name) for name in below]


class Series:
    """Jobs that follow one another at one DEST."""

    def __init__(self, site, plain, where, every, ranks):
        self._site, self._where, self._every, self._ranks = site, where, every, ranks
        self._in_place, self._dest = InPlace(plain, ranks), site.home / "d"
        self._id, self._attempt, self._nodes, self._runs = 6, 0, list(NODES), 0
        # DEST, and the next resume, may hold the state after so many steps, or any later one.
        self._oldest = 0
        self.story = []
        shutil.copy(steps.__file__, site.dir)

    def seed(self, changes):
        """What DEST holds before the first job."""
        self._in_place.begin()
        for change in changes:
            self._in_place.change(change)
        self._dest.mkdir()
        for _, *step in self._in_place.steps:
            steps.do(self._dest, *step)
        self._site.give(self._dest)
        self._oldest = len(self._in_place.steps)
        self.story += ["DEST starts with", *self._in_place.steps]
        time.sleep(0.02)

    def run(self, job, options):
        self._start(job, options)
        try:
            if self._wait(lambda: len(list(self._control.glob("seen-*"))) == self._ranks):
                self._check_resume()
                self._work(job)
            self._end(job)
        finally:
            self.story.append(self._script.output)

    def _start(self, job, options):
        is_requeued, self._runs = job.is_requeued and self._runs, self._runs + 1
        self._id, self._attempt = (self._id, self._attempt + 1) if is_requeued else (self._id + 1, 0)
        self._control = trees.write(self._site.dir / f"tmp/{self._runs}", {"plan": "", "done": ""})
        self._site.give(self._control)
        # How many steps had been done when COMMAND started, if it has.
        self._began = None
        task = f"python3 -IS /mnt/steps.py /mnt/tmp/{self._runs}"
        options += " --every 0.1s" * self._every
        line = f"scratch run --out o:d {options} -- srun bash -c 'cd $LOCAL_SCRATCH/o; exec {task}'"
        if self._where == "here":
            line = f"cd d; scratch run --here {options} -- srun {task}"
        nodes = self._nodes[: self._ranks]
        self._faults = self._stop_after(job.survives) if job.ending == "die saving" else None
        self.story.append(
            f"job {self._id}.{self._attempt} on {nodes}, to {job.ending} {self._faults}: {line}"
        )
        self._script = self._site.start(
            line, job=self._id, attempt=self._attempt, nodes=nodes, faults=self._faults
        )

    def _stop_after(self, changes):
        """Half of the time only changes to results count, so that a commit is cut short as it is applied."""
        if changes % 2:
            return {"STOP_IN": "/mnt/home/d/[!.]*", "STOP_AT": str(changes // 2 % 12)}
        return {"STOP_IN": "/mnt/home/d/*", "STOP_AT": str(changes)}

    def _is_stopped(self):
        return bool(self._faults and self._script.is_stopped())

    def _wait(self, condition, timeout=150):
        """False if the job has been stopped on purpose."""
        has_come = self._script.wait_until(lambda: condition() or self._is_stopped(), timeout)
        assert has_come, "the job has ended too soon"
        return condition()

    def _check_resume(self):
        first, *others = map(trees.state, sorted(self._control.glob("seen-*")))
        assert others == [first] * len(others), "the nodes were given different states"
        states = self._in_place.states
        matches = [count for count in range(self._oldest, len(states)) if states[count] == first]
        assert matches, (
            f"COMMAND was given no state from step {self._oldest} on{differences(first, states[-1])}"
        )
        self.story.append(f"COMMAND was given the state after {matches[-1]} of {len(states) - 1} steps")
        self._in_place.go_back(matches[-1])
        self._oldest = self._sent = self._began = matches[-1]

    def _work(self, job):
        self._in_place.begin()
        self._send(job.first)
        if self._every and self._await_save():
            self._oldest = self._sent
        self._send(job.then)

    def _send(self, changes):
        for change in changes:
            self._in_place.change(change)
        self._add_to_plan(self._in_place.steps[self._sent :])
        self._sent = len(self._in_place.steps)
        done = self._control / "done"
        assert self._script.wait_until(lambda: done.stat().st_size == self._sent - self._began)

    def _add_to_plan(self, lines):
        self.story += lines
        with open(self._control / "plan", "a") as plan:
            plan.writelines(json.dumps(line) + "\n" for line in lines)

    def _await_save(self):
        def is_saved():
            time.sleep(0.04)
            try:
                return trees.state(self._dest) == self._in_place.states[-1]
            except OSError:  # A save is being applied.
                return False

        deadline = time.monotonic() + PATIENCE
        self._wait(lambda: is_saved() or time.monotonic() > deadline)
        if self._is_stopped():
            return False
        self._check_dest("--every did not bring DEST up to date")
        self.story.append("(saved)")
        return True

    def _end(self, job):
        script = self._script
        if job.ending in ("succeed", "fail", "die saving"):
            self._add_to_plan([[0, "exit", status := int(job.ending == "fail")]])
            if not script.wait_until(self._is_stopped):
                assert script.wait() == status
                assert "Traceback" not in script.output
                self._check_dest("the job left other files than it would have in place")
                return
        elif self._every:
            time.sleep(job.survives / 100)
        script.kill()
        if job.loses_nodes and job.ending != "die rescuing":
            self.story.append("killed, and its nodes are lost")
            for _ in range(self._ranks):
                self._site.set_down(self._nodes.pop(0))
            return
        self.story.append("killed, and rescued")
        if job.ending == "die rescuing":
            self._rescue_in_part(job.survives // 2)
        self.story.append(script.rescue())
        if self._began is not None:
            self._check_dest("the rescue left other files than the job had")

    def _rescue_in_part(self, changes):
        *others, last = self._script.nodes
        for node in others:
            self._site.rescue(self._id, node, self._attempt)
        command = self._site.rescue_command(self._id, last, self._attempt)
        rescue = self._site.start(command, nodes=[last], faults=self._stop_after(changes))
        rescue.wait_until(rescue.is_stopped)
        rescue.kill()

    def _check_dest(self, problem):
        if wrong := differences(trees.state(self._dest), self._in_place.states[-1]):
            raise AssertionError(problem + wrong)
        self._oldest = len(self._in_place.steps)


@side_by_side
@pytest.mark.parametrize("ranks", [1, 2], ids=["one node", "two nodes"])
@pytest.mark.parametrize("every", [True, False], ids=["every", "at the end"])
@pytest.mark.parametrize("where", ["out", "here"])
def test_jobs_leave_and_resume_what_they_would_have_in_place(where, every, ranks):
    @seed(f"{SEED} {where} {every} {ranks}")
    @settings(
        max_examples=int(EXAMPLES or 3),
        database=None,
        deadline=None,
        phases=[Phase.generate, *[Phase.shrink] * bool(EXAMPLES)],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(CHANGES, st.lists(JOBS, min_size=2, max_size=3), st.booleans())
    def check(before, jobs, resumes):
        assume(len({change.kind for job in jobs for change in job.first}) > 1)
        last = Job([], [], "succeed", 0, False, False)
        with Site() as site, tempfile.TemporaryDirectory() as plain:
            series = Series(site, Path(plain, "d"), where, every, ranks)
            # Without --resume, the PATH of an --out starts empty.
            if where == "here" or resumes:
                series.seed(before)
            try:
                for number, job in enumerate([*jobs, last]):
                    is_needed = where == "out" and number
                    series.run(job, "--mirror" + " --resume" * bool(resumes or is_needed))
            except AssertionError as error:
                raise AssertionError("\n".join(map(str, [error, "", *series.story]))) from None

    os.umask(0o022)  # The jobs' own.
    check()

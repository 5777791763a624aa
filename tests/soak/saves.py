"""Judges the saves: what jobs resumed from, what they were told, and what DEST holds in the end."""

import os
import re
from collections import Counter, defaultdict

from tests.rigs import trees
from tests.soak import train

_SAID_SAVED = re.compile(r"^scratch: saved ", re.MULTILINE)
_HIDDEN = ".scratch-saves"
# What the hidden directory may keep for a later job.
_KEPT = re.compile(r"(state|replaced|shut)-.*(?<!\.tmp)")
# The records that an ended attempt keeps for as long as its rescues are not committed.
_RECORD = re.compile(r"claim|due|directories|packed|plan|state|(part|busy)-n\d+(@\w+)?")
_SET_APART = re.compile(r"(rescued|removed|replaced)-\d+\.\d+")
# A plain job's names end in the attempt that made them. The user's edits are judged on their own.
_OF_ATTEMPT = re.compile(r"[\w-]+\.(\d+)(\.n\d+)?")
_EDITED = re.compile(r"settings|notes(\.\d+)?")


class Saves:
    """Each list is of one kind of harm. `results` pairs each declared result with where it was found.

    `homes` gives a user's home."""

    def __init__(self, dests, plans, entries, results, logs, homes):
        self._dests, self._logs, self._homes = dests, logs, homes
        self.facts = Counter()
        self.impossible, self.overwritten, self.false, self.different = [], [], [], []
        by_job = defaultdict(list)
        for entry in entries:
            by_job[entry.job].append(entry)
        for name, own in by_job.items():
            self._check_edits(own)
            if plans[name].kind == "train":
                self._check_resumes(own)
                self._check_last_state(plans[name], own)
            self._compare_with_in_place(plans[name], own)
        self.false += [
            f"{result} is {outcome}"
            for result, outcome in results
            if outcome in ("lost", "rescued") and self._was_told_saved(result, by_job[result.job])
        ]

    def _compare_with_in_place(self, plan, entries):
        """If the job's last attempt succeeded."""
        attempts = list(dict.fromkeys(each.attempt for each in entries if each.what in ("declared", "began")))
        last = max(attempts, key=lambda attempt: [*map(int, attempt.split("."))], default=None)
        if not any(each.what in ("succeeded", "verified") and each.attempt == last for each in entries):
            return
        had_one_attempt = len(attempts) == 1 and last.rpartition(".")[2] == "0"

        def counts(name):
            top = name.partition("/")[0]
            if _SET_APART.fullmatch(top):
                return had_one_attempt and not (top.startswith("removed") and "--no-mirror" in plan.options)
            made_by = _OF_ATTEMPT.fullmatch(top)
            return not _EDITED.fullmatch(top) and (not made_by or made_by[1] == last)

        found = trees.state(self._dests[plan.name])
        expected = trees.state(self._homes(plan.user) / "in-place" / plan.name / last)
        assert expected, f"{plan.name} did nothing in place"
        self.facts["DESTs compared with the same job in place"] += 1
        self.different += [
            f"{plan.name}: {name} is {found.get(name, 'missing')}; in place, {expected.get(name, 'missing')}"
            for name in sorted(filter(counts, found | expected))
            if found.get(name) != expected.get(name)
        ]

    def _was_told_saved(self, result, entries):
        if any(entry.what == "succeeded" and entry.attempt == result.attempt for entry in entries):
            return True
        is_alone = all(entry.attempt == result.attempt for entry in entries)
        return is_alone and bool(_SAID_SAVED.search(self._logs.get(result.job, "")))

    def _check_edits(self, entries):
        for edit in (entry for entry in entries if entry.what == "edited"):
            self.facts["edits in DEST while a job ran"] += 1
            if edit.attempt not in train.read(self._dests[edit.job], edit.details[0]).split():
                self.overwritten.append(f"{edit} has lost the user's edit")

    def _check_resumes(self, entries):
        runs, highest, flawed = defaultdict(list), 0, set()
        for entry in entries:
            if entry.what == "resumed":
                runs[entry.attempt].append(entry)
        for ranks in runs.values():
            stamps = {rank.details[0] for rank in ranks}
            step = max(map(train.step_of, stamps))
            bad = next((rank for rank in ranks if rank.details[1:]), ranks[0] if len(stamps) > 1 else None)
            self.facts["resumes from a checkpoint"] += step > 0
            if step < highest:
                self.overwritten.append(
                    f"{ranks[0]} is behind step {highest}, which an earlier run was given"
                )
            highest = max(highest, step)
            # A run that was given a flawed state may have saved it again as it was.
            if not bad or stamps & flawed:
                continue
            flawed |= stamps
            self.impossible.append(bad)
            self.facts[f"impossible resumes ({(bad.details[1:] or ['ranks differ'])[0].rstrip(':')})"] += 1

    def _check_last_state(self, plan, entries):
        """A run's word holds until the next run starts."""
        current = saved = None
        for entry in entries:
            if entry.what == "declared":
                current, saved = entry.attempt, None
            elif entry.what == "verified" and entry.attempt == current:
                self.facts["checkpoints compared with DEST after status 0"] += 1
                if entry.details[1:]:
                    self.false.append(entry)
                else:
                    saved = entry
        if saved:
            dest = self._dests[plan.name]
            latest, flaw = train.read(dest, "latest"), train.flaw(dest, plan.nodes)
            if flaw or latest != saved.details[0]:
                self.overwritten.append(f"{saved} was saved, but DEST now has {latest!r} {flaw}")


def temporaries(dest):
    """An attempt's directory counts once, if it holds any upload."""
    found = []
    for top, directories, files in os.walk(dest):
        if os.path.basename(top).startswith(_HIDDEN):
            others = [f"{top}/{name}" for name in directories + files if not _KEPT.fullmatch(name)]
            found += [path for path in others if not _holds_only_records(path)]
            directories.clear()
        else:
            ours = (name for name in directories + files if name.startswith(".scratch-"))
            found += [f"{top}/{name}" for name in ours if not name.startswith(_HIDDEN)]
    return found


def _holds_only_records(path):
    names = (name for _, _, files in os.walk(path) for name in files)
    return os.path.isdir(path) and all(map(_RECORD.fullmatch, names))

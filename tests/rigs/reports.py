"""Nodes' reports, made up, for fleets that are larger or unluckier than a test cluster."""

import time

from slurm_scratch.admin.fleet.schema import Cached, Parked, State


def state(node, age=0, **changes):
    fields = {"version": "1", "root": "/local", "backing": "disk", "problem": None, "size": 1 << 42}
    fields |= {"free": 1 << 41, "faults": [], "jobs": [], "parked": [], "cached": []}
    fields |= {"cache_entries": 0, "cache_bytes": 0}
    return State(format=1, node=node, time=time.time() - age, **fields | changes)


def parked(job, user):
    now, directory = time.time(), f"/local/.slurm-scratch/parked/{job}"
    return Parked(job, 0, user, directory, now, now + 9e4, 1, "disk quota exceeded", "waiting", None, 9, True)


def cached(user, source):
    return Cached(user, source, 10, 1 << 30, time.time(), [])

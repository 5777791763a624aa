"""Our host lists agree with scontrol's."""

import random

import pytest

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from tests.rigs.cluster import Cluster


def test_random_lists_expand_and_fold_as_scontrol_does():
    rng = random.Random(1)
    names = [
        f"{stem}{n:0{width}}" for stem in ("n", "gpu-a", "r1c") for width in (1, 3) for n in range(7, 13)
    ]
    names += ["login", "n99", "n100"]
    lists = [[name for name in names if rng.random() < 0.6] for _ in range(30)]
    lists += [rng.sample(names, 9) for _ in range(10)]
    ours = [hostlist.fold(hosts) for hosts in lists]
    with Cluster(1, hooks=False) as cluster:

        def show(what, texts):
            script = f'while read -r text; do scontrol show {what} "$text" | paste -s; done'
            return cluster.shell(script, stdin="\n".join([*texts, ""])).stdout.splitlines()

        assert [line.split() for line in show("hostnames", ours)] == lists
        assert [hostlist.expand(line) for line in show("hostlist", map(",".join, lists))] == lists
        assert show("hostnames", ["r[1-2]c[08-10]"])[0].split() == hostlist.expand("r[1-2]c[08-10]")


@pytest.mark.parametrize("text", ["", "n[", "n[3-1]", "n[1-99999999999]", "n1,,n2", "n 1", "(null)"])
def test_what_is_no_host_list_is_refused(text):
    with pytest.raises(ScratchError):
        hostlist.expand(text)

"""A node's side of `scratch rescue --to`."""

import os
import signal

from slurm_scratch.staging.run.rescue import NodeRescue
from tests.rigs import trees
from tests.rigs.local_job import LocalJob, in_child


def killed_job(top, *paths):
    """Each output holds a file with its PATH. Returns the job's directory."""

    def command(job):
        for path in "out", *paths:
            trees.write(job.roots["n1"] / "job" / path, {"result": path})
        os.killpg(0, signal.SIGKILL)

    job = LocalJob(top, nodes=1, outputs=[f"{path}:{top}/dest{n}" for n, path in enumerate(paths)])
    job.start(command).wait()
    return job.roots["n1"] / "job"


def is_rescued(parked, to):
    def work():
        assert not NodeRescue(str(parked), "7", "0", "n1", to=str(to)).run()

    return not os.waitpid(in_child(work), 0)[1]


def test_outputs_with_one_last_name_do_not_replace_each_other(tmp_path):
    parked = killed_job(tmp_path, "b/out", "b/logs")
    (to := tmp_path / "spare").mkdir()
    assert is_rescued(parked, to)
    found = {str(path.relative_to(to)): path.read_text() for path in to.rglob("result")}
    assert found == {
        "out/rescued-7.0/n1/result": "out",
        "b/out/rescued-7.0/n1/result": "b/out",
        "logs/rescued-7.0/n1/result": "b/logs",
    }


def test_a_directory_that_the_node_does_not_see_is_not_made_on_its_own_disk(tmp_path):
    assert not is_rescued(killed_job(tmp_path), tmp_path / "unmounted")
    assert not (tmp_path / "unmounted").exists()

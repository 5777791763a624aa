"""stage-in --cache between real jobs."""

import json
import os
import re
import shutil

import pytest

from slurm_scratch import layout
from tests.rigs import dataset, slowfs, trees
from tests.rigs.cluster import USERS, Cluster, wait_until

pytestmark = pytest.mark.needs(*slowfs.NEEDS, "mkfs.xfs")

STAGE = "scratch stage-in --cache /shared/audio"
CHECKED = f"{STAGE}; srun bash -c 'diff -r audio $LOCAL_SCRATCH/audio/'"
HOLD = "echo staged; until [[ -e go ]]; do sleep 0.1; done"
OUTSIDER = "first.last@corp.example"
SIZE = 12_000_000


@pytest.fixture(scope="module")
def running():
    setup = slowfs.mount("shared", 100, uncached=True) + slowfs.mount("slow", 300_000)
    setup += "echo lab:x:61100:alice,bob >>/etc/group; install -d -m 1777 /project\n"
    with Cluster(2, setup=setup, local="xfs:320M", config="cache:\n  max_size: 50M\n") as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.give(dataset.make("audio", running.home(), 4 / 96))
    yield running
    for node in running.nodes:
        running.on(node, "rm -rf /local/cache/*/* /local/cache/.groups/*/* /project/*")
    for path in running.home().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def read_by(cluster, script, *options):
    """The bytes that a job reads from shared storage."""
    before = slowfs.bytes_read(cluster, "shared")
    cluster.run(script, *options)
    return slowfs.bytes_read(cluster, "shared") - before


def cached(cluster, node="n1"):
    return json.loads(cluster.shell(f"srun -w {node} scratch cache list --json").stdout)


def sweep_with_no_room(cluster):
    # The sweep reads only the site's config.
    config = "/etc/slurm-scratch/config.yaml"
    cluster.on("n1", f"sed -i s/50M/1K/ {config}")
    try:
        cluster.on("n1", "scratch sweep")
    finally:
        cluster.on("n1", f"sed -i s/1K/50M/ {config}")


def test_a_later_job_reads_no_data_and_gets_a_read_only_copy(cluster):
    assert read_by(cluster, CHECKED, "--nodes=2") == SIZE
    probe = (
        "cd $LOCAL_SCRATCH; [[ $(readlink audio) == /local/cache/alice/* && -z $(find audio/ -writable) ]]"
    )
    assert read_by(cluster, f"{CHECKED}; {probe}", "--nodes=2") == 0
    (entry,) = cached(cluster)
    assert (entry["source"], entry["files"], entry["jobs"]) == ("/shared/audio", 4, [])
    assert "Permission denied" in cluster.shell("srun ls /local/cache/alice", "bob", check=False).stderr


def test_an_environments_headers_stay_on_the_server_and_an_edit_to_one_shows(cluster):
    cluster.shell("""python -m venv --without-pip venv; cd venv/lib/*/site-packages
        mkdir -p mod/include; echo 'VALUE = 1' >mod/__init__.py; truncate -s 5M mod/include/large.h""")
    header = "lib/*/site-packages/mod/include"
    command = f"""srun sh -ec 'python -c "import mod"; cat $VIRTUAL_ENV/{header}/a.h'"""
    outputs, before = [], slowfs.bytes_read(cluster, "shared")
    for value in 1, 22:
        cluster.shell(f"cd venv/{header}; echo '#define A {value}' >a.h")
        outputs.append(cluster.run(f"scratch run --env /shared/venv -- {command}", "--nodes=2"))
        assert outputs[-1].count(f"#define A {value}\n") == 2
    assert slowfs.bytes_read(cluster, "shared") - before < 1_000_000
    assert "found venv in the cache" in outputs[1] and "leads out" not in outputs[1]
    cluster.run("scratch cache clear", "--nodelist=n1")
    assert not cached(cluster) and cluster.shell(f"ls venv/{header}").stdout.split() == ["a.h", "large.h"]


@pytest.mark.parametrize("change", ["echo 1 >>speaker0/00000.wav", "touch new", "rm speaker1/*"])
def test_any_change_is_noticed(cluster, change):
    cluster.run(f"{STAGE}; (cd audio; {change}); {CHECKED}", "--nodelist=n1")
    assert len(cached(cluster)) == 2


@pytest.mark.parametrize("holder", ["n1", "n2"])
def test_a_node_that_has_the_entry_serves_the_others(cluster, holder):
    archive = "scratch stage-in --cache --extract /shared/set.tar"
    cluster.run(f"tar cf set.tar audio; {STAGE}; {archive}", f"--nodelist={holder}")
    script = f"{CHECKED}; {archive}; srun bash -c 'diff -r audio $LOCAL_SCRATCH/set/audio'"
    # An archive's first bytes tell its format.
    assert read_by(cluster, script, "--nodes=2") <= 3 * 4096
    assert len(cached(cluster, "n1")) == len(cached(cluster, "n2")) == 2


def test_a_change_costs_only_the_changed_file(cluster):
    cluster.run(STAGE, "--nodes=2")
    assert read_by(cluster, f"echo 1 >audio/speaker0/00000.wav; {CHECKED}", "--nodes=2") == 2


def shared_in_lab(cluster, then=""):
    """Alice's data in /project, which the group lab may read. Returns a script that stages and checks it."""
    cluster.shell(
        f"cp -r audio /project; cd /project; chgrp -R lab audio; chmod -R u=rwX,g=rX,o= audio; {then}"
    )
    stage = "scratch stage-in --cache --group lab /project/audio"
    return f"umask 002; {stage}; diff -r /project/audio $LOCAL_SCRATCH/audio/; realpath $LOCAL_SCRATCH/audio"


def test_a_member_uses_anothers_entry_and_cannot_change_it(cluster):
    script = shared_in_lab(cluster)
    cluster.run(f"{script}; scratch stage-in --cache --to own /project/audio", "--nodelist=n1")
    probe = 'cd -P $LOCAL_SCRATCH/audio/../..; echo "writable: $(find . -writable ! -path "./pins/*" 2>&-).."'
    output = cluster.run(f"{script}; {probe}", "--nodelist=n1", user="bob")
    assert "found audio in the cache" in output and "/local/cache/.groups/alice/" in output
    assert "writable: ./pins.." in output
    assert not cluster.on("n1", "find /local/cache -type f -links +1").stdout
    outsider = cluster.shell("srun -w n1 sh -c 'ls /local/cache/.groups/alice/*/'", OUTSIDER, check=False)
    assert (outsider.returncode != 0, outsider.stdout) == (True, "")
    assert "you are not in lab" in cluster.shell(f"srun bash -c '{script}'", OUTSIDER, check=False).stderr
    # Without the option, he trusts no one.
    assert "staged audio" in cluster.run(
        "scratch stage-in --cache /project/audio", "--nodelist=n1", user="bob"
    )
    cluster.shell("echo 1 >/project/audio/new")
    output = cluster.run(script, "--nodelist=n1", user="bob")
    assert "2 B had changed" in output and "/local/cache/.groups/bob/" in output


@pytest.mark.parametrize(
    "inputs",
    [
        "--in '/project/audio/*/00000.wav'",
        "--in '/project/pair.*'",
        "--extract --in /project/set.tar",
        "--writable --in /project/audio",
    ],
)
def test_each_kind_of_source_is_shared(cluster, inputs):
    shared_in_lab(cluster, "tar cf set.tar audio; echo >pair.a; echo >pair.b")
    script = f"umask 077; scratch run --cache --group lab {inputs} -- sh -c 'tar -ch $SCRATCH_IN | wc -c'"
    cluster.run(script, "--nodelist=n1")
    output = cluster.run(script, "--nodelist=n1", user="bob")
    assert "in the cache on 1 node" in output and "denied" not in output


def test_an_entry_stays_while_another_members_job_uses_it(cluster):
    script = shared_in_lab(cluster)
    cluster.run(script, "--nodelist=n1")
    hold = "echo staged; until [[ -e /project/go ]]; do sleep 0.1; done"
    job = cluster.submit(
        f"{script}; {hold}; diff -r /project/audio $LOCAL_SCRATCH/audio/", "-wn1", user="bob"
    )
    job.wait_for("staged\n")
    assert "a job is using it" in cluster.run("scratch cache clear", "--nodelist=n1")
    sweep_with_no_room(cluster)
    cluster.shell("touch /project/go")
    assert job.wait() == "COMPLETED", job.output
    assert "removed 1 data set" in cluster.run("scratch cache clear", "--nodelist=n1")
    cluster.run(script, "--nodelist=n1")
    sweep_with_no_room(cluster)
    assert not os.listdir(cluster.local("n1") / "cache/.groups/alice")


@pytest.mark.parametrize(
    "spoil",
    [
        f"rm {layout.EXPORTS}/{{job}}",  # As for a job whose prolog was skipped.
        "cd /local/cache/.groups/alice/*/pins; touch {job}; chown --reference=. {job}",
    ],
)
def test_a_member_whose_pin_would_not_count_makes_an_entry_of_his_own(cluster, spoil):
    script = shared_in_lab(cluster)
    cluster.run(script, "--nodelist=n1")
    job = cluster.submit(
        f"echo ready; until [[ -e /project/go ]]; do sleep 0.1; done; {script}", "-wn1", user="bob"
    )
    job.wait_for("ready\n")
    cluster.on("n1", spoil.format(job=job.id))
    cluster.shell("touch /project/go")
    assert job.wait() == "COMPLETED" and "/local/cache/.groups/bob/" in job.output, job.output


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ("echo secret >audio/token; chmod 600 audio/token", "lab cannot read /project/audio/token"),
        ("setfacl -m u:bob:- audio/speaker1", "lab cannot read /project/audio/speaker1"),
        ("mkdir -m 700 mine; mv audio mine; ln -s mine/audio", "lab cannot enter /project/mine"),
    ],
)
def test_what_the_group_cannot_read_is_cached_privately(cluster, change, why):
    output = cluster.run(shared_in_lab(cluster, change), "--nodelist=n1")
    assert f"audio is cached for you alone: {why}" in output and "/local/cache/alice/" in output


def test_an_entry_of_someone_outside_the_group_is_not_used(cluster):
    script = shared_in_lab(cluster)
    cluster.run(script, "--nodelist=n1")
    cluster.run("true", "--nodelist=n1", user=OUTSIDER)
    cluster.on("n1", f"cd /local/cache/.groups; mv alice/* {OUTSIDER}; chown -R {USERS[OUTSIDER]} {OUTSIDER}")
    assert "/local/cache/.groups/bob/" in cluster.run(script, "--nodelist=n1", user="bob")


def test_a_job_that_is_submitted_under_env_gets_the_original(cluster):
    child = "echo child $VIRTUAL_ENV $(command -v python) $TORCHINDUCTOR_CACHE_DIR"
    script = f"""
        /usr/bin/python3 -m venv --without-pip venv
        scratch run --env venv -- sbatch --wait -w n1 -o child.out --wrap '{child}'; cat child.out
    """
    expected = "child /home/alice/venv /home/alice/venv/bin/python /local/cache/alice/kernels-inductor\n"
    assert expected in cluster.run(script, "--nodelist=n1")


@pytest.mark.parametrize("options", ["", "--cache", "--shard"])
def test_the_background_copy_reaches_every_node_and_reads_the_source_once(cluster, options):
    wait = 'until [[ -z $(find $SCRATCH_IN/ -lname "/shared/*") ]]; do sleep 0.1; done'
    check = "cd $SCRATCH_IN; for file in */*; do cmp $file ~/audio/$file; done"
    script = f"scratch run --background {options} --in /shared/audio -- srun bash -ec '{wait}; {check}'"
    assert read_by(cluster, script, "--nodes=2") == SIZE


def test_the_background_copy_comes_from_a_node_that_has_it_cached(cluster):
    cluster.run(STAGE, "--nodelist=n2")
    wait = "until grep -q is.local slurm-$SLURM_JOB_ID.out; do sleep 0.1; done"
    command = f"{wait}; srun diff -r audio $SCRATCH_IN/"
    assert (
        read_by(cluster, f"scratch run --background --cache-in /shared/audio -- bash -ec '{command}'", "-N2")
        == 0
    )


def test_the_background_copy_leaves_room_for_results(cluster):
    for number in range(16):
        trees.write(cluster.home() / "large", {str(number): bytes([number + 1]) * (20 << 20)})
    wait = "until grep -q is.local slurm-$SLURM_JOB_ID.out; do sleep 0.1; done"
    command = f"{wait}; diff -r large $SCRATCH_IN; head -c 40M /dev/zero >$LOCAL_SCRATCH/result"
    output = cluster.run(f"scratch run --background --in large -- bash -ec '{command}'", "--nodelist=n1")
    local = re.search(
        r"(\d+) MiB of large \(320 MiB\) is local on 1 node, and the rest is read in place", output
    )
    assert 100 <= int(local[1]) <= 240


def test_the_background_copy_gives_way_to_results_that_come_meanwhile(cluster):
    trees.write(cluster.home() / "large", {"file": b"x" * (100 << 20)})
    fill = (
        "fallocate -l $(( $(df --output=avail -B1 $LOCAL_SCRATCH | tail -1) * 7 / 10 )) $LOCAL_SCRATCH/result"
    )
    wait = "until grep -q is.local slurm-$SLURM_JOB_ID.out; do sleep 0.1; done"
    command = f"{fill}; {wait}; diff -r large $SCRATCH_IN"
    output = cluster.run(
        f"scratch run --background --in /slow/large -- bash -ec '{command}'", "--nodelist=n1"
    )
    assert "0 B of large (100 MiB) is local" in output and "what room is left is for results" in output


def test_the_background_copy_needs_a_source_that_every_node_sees(cluster):
    script = "mkdir $TMPDIR/own; scratch run --background --in $TMPDIR/own -- true || echo status $?"
    output = cluster.run(script, "--nodes=2")
    assert "n2 cannot see" in output and "status 2" in output


def test_jobs_that_start_together_make_one_copy(cluster):
    assert read_by(cluster, CHECKED, "--array=1-6", "--nodelist=n1") == SIZE


def test_another_job_takes_over_from_a_copier_that_dies(cluster):
    stage = "scratch stage-in --cache /slow/audio"
    first = cluster.submit(f"exec {stage}", "--nodelist=n1")
    wait_until(lambda: cluster.on("n1", "ls /local/cache/alice/*/tmp/.s*", check=False).stdout, "the copy")
    cluster.shell(f"scancel --batch --signal=STOP {first.id}")
    second = cluster.submit(f"{stage} && diff -r audio $LOCAL_SCRATCH/audio/", "--nodelist=n1")
    second.wait_for("waiting for another copy")
    assert cached(cluster) == []
    cluster.shell(f"scancel --batch --signal=KILL {first.id}")
    assert second.wait() == "COMPLETED", second.output


def test_an_entry_in_use_survives_clear_and_the_sweep(cluster):
    job = cluster.submit(f"{STAGE}; {HOLD}; diff -r audio $LOCAL_SCRATCH/audio/", "--nodelist=n1")
    job.wait_for("staged\n")
    assert "kept /shared/audio: a job is using it" in cluster.run("scratch cache clear", "--nodelist=n1")
    cluster.run("scratch stage-in --cache /shared/audio/speaker0", "--nodelist=n1")
    assert len(cached(cluster)) == 2
    sweep_with_no_room(cluster)
    assert [(entry["source"], entry["jobs"]) for entry in cached(cluster)] == [("/shared/audio", [job.id])]
    (cluster.home() / "go").touch()
    assert job.wait() == "COMPLETED"
    assert "removed 1 data set" in cluster.run("scratch cache clear", "--nodelist=n1")
    assert not os.listdir(cluster.local("n1") / "cache/alice")


def test_what_cannot_fit_in_the_cache_is_staged_as_usual(cluster):
    trees.write(cluster.home() / "audio", {"large": bytes(60 << 20)})
    output = cluster.run(f"{CHECKED}; [[ ! -L $LOCAL_SCRATCH/audio ]]", "--nodes=2")
    assert "audio is not cached on n[1-2]: it takes 71.5 MiB, more than the cache has room for" in output


def test_a_plain_stage_in_replaces_the_link_and_leaves_the_entry_alone(cluster):
    script = f"{STAGE}; scratch stage-in /shared/audio; touch $LOCAL_SCRATCH/audio/mine"
    cluster.run(script, "--nodelist=n1")
    assert read_by(cluster, CHECKED, "--nodelist=n1") == 0


def test_what_a_power_cut_may_have_damaged_is_not_used(cluster):
    cluster.run(STAGE, "--nodelist=n2")
    cluster.crash("n2")
    cluster.boot("n2")
    assert cached(cluster, "n2") == []
    assert read_by(cluster, CHECKED, "--nodelist=n2") == SIZE


def test_named_inputs_a_list_and_an_environment_reach_every_task(cluster):
    files = {"ref/x.bam": "data", "ref/x.bam.bai": "index", "list": "x.bam\r\n"}
    cluster.give(trees.write(cluster.home(), files))
    script = """
        /usr/bin/python3 -m venv --without-pip venv
        printf '#!%s\\nimport sys; print("in", sys.prefix)' ~/venv/bin/python >venv/bin/tool
        chmod +x venv/bin/tool
        scratch run --cache --env venv --in 'BAM=ref/x.bam*' -- srun bash -ec 'cat $(realpath $BAM).bai; tool'
        scratch stage-in --cache --writable --files-from list ref
        scratch stage-in --shard --to shares ref/*
        srun bash -ec 'cd $LOCAL_SCRATCH; echo more >>ref/x.bam; echo has ref/* and $(ls shares | wc -l)'
    """
    output = cluster.run(script, "--nodes=2")
    counts = [output.count(text) for text in ("index", "in /local/cache/alice/", "has ref/x.bam and 1")]
    assert counts == [2, 2, 2], output


def test_run_in_a_salloc_shell_warns_unless_the_command_is_srun(cluster):
    done = cluster.shell("salloc -Q bash -ec 'scratch run -- echo ran; scratch run -- srun true'")
    assert (done.stdout, done.stderr.count("scratch: ")) == ("ran\n", 1)
    assert "it needs srun: scratch run ... -- srun echo" in done.stderr

"""stage-in and stage-out across the nodes of real jobs."""

import json
import shutil

import pytest

from tests.rigs import dataset, slowfs, trees
from tests.rigs.cluster import Cluster
from tests.rigs.installed import CACHE

pytestmark = pytest.mark.needs(*slowfs.NEEDS, "scp")

EACH = "srun --overlap --ntasks-per-node=1"
# Asked for any two, Slurm passes over a node whose last epilog is still running.
FIRST_TWO = "--nodelist=n1,n2"
# Slurm's own, behind a script that shows whether it was used.
SGATHER = f"""
install {CACHE}/sgather /opt
printf '%s\\n' '#!/bin/sh' 'touch /home/alice/gathered' 'exec /opt/sgather "$@"' >/usr/local/bin/sgather
chmod 755 /usr/local/bin/sgather
"""


@pytest.fixture(scope="module")
def cluster():
    setup = slowfs.mount("shared", 100, uncached=True) + SGATHER
    with Cluster(3, setup=setup, conf="GresTypes=token", node="Gres=token:2") as cluster:
        yield cluster
        assert not cluster.drained()


@pytest.fixture
def home(cluster):
    home = cluster.home()
    cluster.give(trees.write(home / "data", {"a": "1", "sub/b": "2"}))
    yield home
    assert not [line for line in cluster.processes() if "slurm_scratch.staging" in line]
    for path in home.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def reports(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith(("[", "{"))]


@pytest.mark.parametrize(
    ("source", "way_in", "way_out", "seed"),
    [("/shared", "relay", "direct", 1), ("~", "relay", "direct", 2), ("~", "sbcast", "sgather", 3)],
)
def test_random_trees_round_trip_through_each_transport(cluster, home, source, way_in, way_out, seed):
    for number in range(3):
        trees.make_random(home / f"trees/{number}", 10 * seed + number, 30)
    cluster.give(home / "trees")
    output = cluster.run(
        f"""scratch stage-in --json --via {way_in} {source}/trees | tr -d '\n'; echo
        scratch stage-out --via {way_out} trees each/%N
        scratch stage-out --via {way_out} trees merged""",
        "--nodes=3",
    )
    assert reports(output)[0][0]["via"] == way_in
    assert (home / "gathered").exists() == (way_out == "sgather")
    original = trees.describe(home / "trees")
    for node in cluster.nodes:
        assert trees.describe(home / "each" / node) == original
    assert {k: v[:5] for k, v in trees.describe(home / "merged").items()} == {
        k: v[:5] for k, v in original.items()
    }


SHAPES = {
    "many tasks": ("-N2 -n5", "{}"),
    "one node": ("-N1", "{}"),
    "no environment": ("-N2 --export=NONE", "PATH={bin}:$PATH; {}"),
    "all memory and a GRES": ("-N2 --ntasks-per-node=8 --mem-per-cpu=1024 --gres=token:2", "{}"),
    "beside a step": ("-N2 --gres=token:2", "srun sleep 60 & sleep 0.5; {}; kill $!"),
    "inside a step": ("-N3", "srun -N1 -n1 --relative=1 bash -c '{}'"),
    "hostile variables": ("-N2", "export SLURM_LABELIO=1 SBCAST_COMPRESS=x SLURM_STDINMODE=none; {}"),
    "heterogeneous": ("-N2 --exclusive : -N1", "{}"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_staging_reaches_every_node_whatever_the_shape(cluster, home, shape):
    options, script = SHAPES[shape]
    work = "scratch stage-in data; scratch stage-in data --via sbcast --to again; scratch stage-out . r/%N"
    cluster.run(script.format(work, bin=cluster.bin), *options.split())
    nodes = sum(int(option[2:]) for option in options.split() if option.startswith("-N"))
    expected = {"data/a": "1", "data/sub/b": "2", "again/data/a": "1", "again/data/sub/b": "2"}
    assert [trees.read(path) for path in (home / "r").iterdir()] == [expected] * nodes


@pytest.mark.parametrize("via", ["relay", "sbcast"])
def test_a_salloc_shell_on_the_login_host_can_stage_and_keeps_its_stdin(cluster, home, via):
    script = f"scratch stage-in --via {via} data; scratch stage-out data r/%N; cat"
    done = cluster.shell(f"salloc {FIRST_TWO} bash -ec '{script}'", stdin="for cat")
    assert done.stdout.startswith("/local/scratch/alice/")
    assert done.stdout.endswith("/data\nfor cat")
    assert trees.read(home / "r") == {"n1/a": "1", "n1/sub/b": "2", "n2/a": "1", "n2/sub/b": "2"}


def test_the_python_functions_work_from_a_thread_as_in_a_notebook(cluster, home):
    program = """
import concurrent.futures, io, sys, slurm_scratch as s
sys.stderr = io.StringIO()
with concurrent.futures.ThreadPoolExecutor() as pool:
    assert pool.submit(s.stage_in, "data").result() == s.job_dir() / "data"
    print(pool.submit(s.stage_out, "data/sub", "~/r/%N").result())
"""
    assert cluster.run(f"python - <<'E'{program}E", FIRST_TWO) == "/home/alice/r\n"
    assert trees.read(home / "r") == {"n1/b": "2", "n2/b": "2"}


def test_a_path_that_each_node_has_for_itself_is_read_on_the_callers(cluster, home):
    cluster.run(
        f"""{EACH} bash -c 'echo $SLURMD_NODENAME >/tmp/own; touch -d @1 /tmp/own'
        scratch stage-in /tmp/own; scratch stage-out own r/%N""",
        "--nodes=3",
    )
    assert trees.read(home / "r") == {f"{node}/own": "n1\n" for node in cluster.nodes}


def test_a_tree_made_in_scratch_can_be_sent_to_the_other_nodes(cluster, home):
    cluster.run(
        "cp -r data $LOCAL_SCRATCH; scratch stage-in $LOCAL_SCRATCH/data; scratch stage-out data/sub r/%N",
        FIRST_TWO,
    )
    assert trees.read(home / "r") == {"n1/b": "2", "n2/b": "2"}


def test_shared_storage_is_read_once_and_a_repeat_sends_only_what_is_missing(cluster, home):
    size = dataset.size_of(dataset.make("audio", home, 0.1))
    before = slowfs.bytes_read(cluster, "shared")
    output = cluster.run(
        """stage() { scratch stage-in --json /shared/audio | tr -d '\n'; echo; }
        stage; stage
        srun -N1 -n1 -w n3 bash -c 'rm $LOCAL_SCRATCH/audio/speaker1/*'
        stage; scratch stage-out audio r/%N""",
        "--nodes=3",
    )
    assert [report["copied_files"] for (report,) in reports(output)] == [9, 0, 1]
    assert slowfs.bytes_read(cluster, "shared") - before == size + 3_000_000
    assert trees.describe(home / "r/n3") == trees.describe(home / "audio")


def test_many_ranks_at_once_get_one_whole_copy(cluster, home):
    size = dataset.size_of(dataset.make("audio", home, 0.1))
    before = slowfs.bytes_read(cluster, "shared")
    output = cluster.run(
        """srun bash -c 'echo bytes $(cat $(scratch stage-in /shared/audio)/*/* | wc -c)'""",
        *("--nodes=3", "--ntasks-per-node=3"),
    )
    assert output.count(f"bytes {size}\n") == 9
    assert slowfs.bytes_read(cluster, "shared") - before == size


@pytest.mark.parametrize("source", ["/shared/set", "set", "set --via sbcast"])
def test_shards_are_disjoint_balanced_and_the_same_each_time(cluster, home, source):
    files = {f"d{number % 4}/{number}": "x" * (number * 37 % 1000) for number in range(90)}
    trees.write(home / "set", files)
    script = "scratch stage-in --shard {0} --to {1}; scratch stage-out {1}/set {1}/%N\n"
    cluster.run(script.format(source, "first") + script.format("set", "second"), "--nodes=3")
    shares = [trees.read(home / "first" / node) for node in cluster.nodes]
    assert sorted(item for share in shares for item in share.items()) == sorted(files.items())
    sizes = [sum(map(len, share.values())) for share in shares]
    assert max(sizes) - min(sizes) < 100
    assert trees.read(home / "first") == trees.read(home / "second")


@pytest.mark.parametrize("via", ["direct", "sgather"])
def test_a_second_name_is_reported_although_it_ends_like_the_first(cluster, home, via):
    output = cluster.run(
        f"""{EACH} bash -c 'mkdir $LOCAL_SCRATCH/out; echo $SLURMD_NODENAME >$LOCAL_SCRATCH/out/2'
        scratch stage-out --via {via} out r""",
        "--nodelist=n1,n2",
    )
    assert "kept 1 under names like 2.n2" in output


@pytest.mark.parametrize("via", ["direct", "sgather"])
def test_different_files_of_one_name_are_all_kept(cluster, home, via):
    output = cluster.run(
        f"""{EACH} bash -c 'mkdir $LOCAL_SCRATCH/out; cd $LOCAL_SCRATCH/out; n=$SLURMD_NODENAME
            echo same >config; echo $n >log; echo $n >rank-$n
            if [[ $n == n2 ]]; then mkdir mixed; echo inner >mixed/x; else echo $n >mixed; fi'
        scratch stage-out --via {via} out r
        scratch stage-out --via {via} --remove out r
        {EACH} bash -c 'test ! -e $LOCAL_SCRATCH/out'""",
        "--nodes=3",
    )
    assert "different files of one name" in output
    assert {name: text.strip() for name, text in trees.read(home / "r").items()} == {
        "config": "same",
        "log": "n1",
        "log.n2": "n2",
        "log.n3": "n3",
        "rank-n1": "n1",
        "rank-n2": "n2",
        "rank-n3": "n3",
        "mixed.n1": "n1",
        "mixed/x": "inner",
        "mixed.n3": "n3",
    }


def test_a_repeat_spares_the_copy_of_a_file_that_another_node_has_removed(cluster, home):
    cluster.run(
        f"""{EACH} bash -c 'mkdir $LOCAL_SCRATCH/out; echo $SLURMD_NODENAME >$LOCAL_SCRATCH/out/log'
        scratch stage-out --remove out r
        srun -N1 -n1 -w n2 bash -c 'mkdir $LOCAL_SCRATCH/out; echo later >$LOCAL_SCRATCH/out/log'
        scratch stage-out --remove out r""",
        FIRST_TWO,
    )
    assert trees.read(home / "r") == {"log": "n1\n", "log.n2": "later\n"}


def test_a_path_on_some_nodes_is_enough_but_not_on_none(cluster, home):
    output = cluster.run(
        """srun -N1 -n1 -w n2 bash -c 'echo 2 >$LOCAL_SCRATCH/only'
        scratch stage-out only r; ! scratch stage-out nowhere r""",
        FIRST_TWO,
    )
    assert "nowhere does not exist on any node" in output
    assert trees.read(home / "r") == {"only": "2\n"}


def test_a_dest_that_is_not_shared_is_refused_or_reached_through_sgather(cluster, home):
    output = cluster.run(
        f"""{EACH} bash -c 'mkdir -p /tmp/dest; hostname >$LOCAL_SCRATCH/$(hostname)'
        if scratch stage-out --via direct . /tmp/dest; then exit 1; fi
        scratch stage-out . /tmp/dest; cp -r /tmp/dest r""",
        FIRST_TWO,
    )
    assert "n2: /tmp/dest is not the directory that it is here" in output
    assert trees.read(home / "r") == {"n1": "n1\n", "n2": "n2\n"}


def test_a_dest_that_would_be_swept_and_a_path_that_cannot_be_seen_are_failures(cluster, home):
    output = cluster.run(
        """cd $LOCAL_SCRATCH; mkdir -p a/b
        scratch stage-out a ../kept || echo status $?
        chmod 0 a; scratch stage-out a/b ~/r || echo status $?"""
    )
    assert "../kept is inside scratch" in output and "on shared storage\nstatus 2\n" in output
    assert "a/b: permission denied\nstatus 1" in output

"""--env with what pip, uv and conda really make, and --writable with Hugging Face datasets, on two nodes."""

import subprocess
import zipfile

import pytest

from tests.rigs import trees
from tests.rigs.cluster import NEEDS, Cluster
from tests.rigs.installed import CACHE

pytestmark = pytest.mark.needs(*NEEDS)

TOOLS = CACHE / "environments"
MAKE = {
    "venv": ("/usr/bin/python3 -m venv {0}", "{0}/bin/pip install --no-index"),
    "uv": (
        f"{TOOLS}/bin/uv venv --python /usr/bin/python3 {{0}}",
        f"{TOOLS}/bin/uv pip install --offline -p {{0}}",
    ),
    "conda": (None, "{0}/bin/pip install --no-index"),
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, local="xfs") as cluster:
        yield cluster


def wheel(home, version):
    name, info = f"hello-{version}-py3-none-any.whl", f"hello-{version}.dist-info"
    files = {
        "hello.py": f"import sys\ndef main(): print('hello {version}', sys.prefix, __file__)",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: hello\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\nhello = hello:main\n",
    }
    with zipfile.ZipFile(home / name, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
        archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"]))
    return name


def make_conda(cluster, name):
    """The nodes have no network, so it is made outside, for the path that it has inside."""
    create = ["micromamba", "create", "--quiet", "--yes", "--always-copy", "--prefix", cluster.home() / name]
    create += ["--relocate-prefix", f"/home/alice/{name}", "--override-channels", "-c", "conda-forge"]
    subprocess.run([*create, "python=3.12", "pip"], check=True)
    cluster.give(cluster.home() / name)


@pytest.mark.parametrize("kind", ["venv", "uv", pytest.param("conda", marks=pytest.mark.needs("micromamba"))])
def test_every_task_runs_from_its_nodes_copy_and_an_install_is_noticed(cluster, kind):
    create, install = (step and step.format(f"~/{kind}") for step in MAKE[kind])
    cluster.shell(create) if create else make_conda(cluster, kind)

    def run(script):
        # The original is out of reach while COMMAND runs.
        away = f"mv {kind} away; trap 'mv away {kind}' EXIT; {script}"
        return cluster.run(f'scratch run --env {kind} -- bash -ec "{away}"', "--nodes=2")

    for version in 1, 2:
        cluster.shell(f"{install} {wheel(cluster.home(), version)}")
        output = run("srun hello")
        assert (output.count(f"hello {version} /local/cache/alice/"), output.count("scratch: ")) == (2, 1), (
            output
        )
    output = run(f"srun python -c 'import ssl, hello; hello.main()'; {'' if kind == 'uv' else 'srun pip -V'}")
    assert f"found {kind} in the cache on 2 nodes" in output
    assert output.count("hello 2 /local/") == 2
    assert kind == "uv" or output.count(" from /local/") == 2
    # Even for uv, which compiles nothing, later jobs have bytecode.
    assert "hello.cpython" in run("python -v -c 'import hello' 2>&1 | grep matches")
    if kind == "conda":
        assert run("srun openssl version -d").count('OPENSSLDIR: "/local/cache/alice/') == 2
        assert (
            cluster.on(
                "n2", "grep -rlI /home/alice/conda /local/cache/alice/*/data/conda/{bin,lib}", check=False
            ).stdout
            == ""
        )


LOAD = """
import sys, datasets
datasets.disable_progress_bars()
rows = datasets.load_dataset("csv", data_files="/home/alice/rows.csv", cache_dir=sys.argv[1], split="train")
if sys.argv[2:]:
    print("sum", sum(rows.map(lambda row: {"n": 2 * row["n"]})["n"]))
"""


def test_datasets_can_lock_and_map_in_a_writable_view(cluster):
    trees.write(cluster.home(), {"rows.csv": "n\n1\n2\n3\n", "load.py": LOAD})
    load = f"env HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1 {TOOLS}/bin/python load.py"
    cluster.shell(f"{load} /home/alice/hf")

    def run(option):
        return f"scratch run --cache {option} --in HF=hf -- srun bash -c '{load} $HF map'"

    assert "Permission denied" in cluster.run(f"! {run('')}", "--nodes=2")
    (entry,) = cluster.local("n2").glob("cache/alice/*/data/hf")
    before = trees.describe(entry)
    output = cluster.run(run("--writable"), "--nodes=2")
    assert ("found hf in the cache on 2 nodes" in output, output.count("sum 12")) == (True, 2)
    assert trees.describe(entry) == before

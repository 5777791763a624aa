"""docs/recipes.md, as it is written, with the real programs."""

import json
import os
import re
import subprocess

import pytest

from tests.rigs import manual, trees
from tests.rigs.cluster import NEEDS, Cluster, wait_until
from tests.rigs.installed import CACHE

pytestmark = pytest.mark.needs(*NEEDS)

BIN = CACHE / "recipes/bin"
APPTAINER, JUPYTER = CACHE / "apptainer/bin", CACHE / "jupyter/bin"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, local="xfs", setup="ln -s /home/project /project") as cluster:
        trees.write(cluster.home("project"), {"images/a.jpg": "a"})
        yield cluster


def submit(cluster, words, directory=".", changes=(), programs=BIN):
    """The recipe with these words, from a directory of alice's."""
    script = manual.example("docs/recipes.md", words)
    for old, new in changes:
        assert old in script
        script = script.replace(old, new)
    path = f"--export=ALL,PATH={programs}:{cluster.bin}:/usr/bin:/bin"
    return cluster.submit(
        script, f"--chdir=/home/alice/{directory}", "--output=/home/alice/slurm-%j.out", path
    )


def finish(job):
    assert job.wait(240) == "COMPLETED", job.output
    return job.output


@pytest.mark.needs("gmx")
def test_gromacs_is_cancelled_and_carries_on_in_the_next_job(cluster):
    topology = (
        '#include "oplsaa.ff/forcefield.itp"\n#include "oplsaa.ff/spc.itp"\n[system]\nwater\n[molecules]\n'
    )
    settings = "nsteps = 4000\ncoulombtype = reaction-field\nrcoulomb = 0.7\nrvdw = 0.7\n"
    trees.write(cluster.home() / "setup", {"topol.top": topology, "grompp.mdp": settings})
    cluster.give(cluster.home() / "setup")
    prepare = "gmx solvate -cs -box 1.9 -o conf.gro -p topol.top; gmx grompp -maxwarn 2 -o ../water/md.tpr"
    cluster.shell(f"set -e; mkdir water; cd setup; {prepare}")
    water = cluster.home() / "water"

    # The first job has no last step, so it is still running when it is cancelled.
    first = submit(cluster, "gmx mdrun", "water", [("30m", "1s"), ("-cpi", "-cpi -nsteps -1 -cpt 0.01")])
    wait_until((water / "md.cpt").exists, "a checkpoint to be saved")
    cluster.shell(f"scancel {first.id}")
    assert first.wait() == "CANCELLED"
    assert "Received the TERM signal" in (water / "md.log").read_text(), first.output

    # GROMACS appends only if the log and the energies match the checksums in the checkpoint.
    output = finish(submit(cluster, "gmx mdrun", "water", [("-cpi", "-cpi -nsteps 100")]))
    assert "continuing from step" in output
    assert "Restarting from checkpoint, appending" in (water / "md.log").read_text()
    assert {"md.tpr", "md.log", "md.edr", "md.cpt", "md.gro"} <= set(os.listdir(water))


TRAIN = """
import os, pathlib, sys, torch, torch.distributed as group
group.init_process_group("gloo")
state = pathlib.Path(sys.argv[4], "state.pt")
total = torch.tensor([len(os.listdir(sys.argv[2]))])
group.all_reduce(total)
if group.get_rank() == 0:
    torch.save(total, state)
group.destroy_process_group()
"""


def test_torchrun_on_two_nodes(cluster):
    trees.write(cluster.home(), {"train.py": TRAIN})
    job = submit(cluster, "torchrun", changes=[("node gpu", "node 1")])
    finish(job)
    show = f"import torch; print(torch.load('results/{job.id}/state.pt'))"
    assert cluster.shell(f'{BIN}/python -c "{show}"').stdout == "tensor([2])\n"


LOAD = 'import datasets; rows = datasets.load_dataset("csv", data_files="/project/rows.csv", split="train")'
FINETUNE = f"""
import os, sys, transformers
{LOAD}
model = transformers.AutoModel.from_pretrained("{MODEL}")
words = transformers.AutoTokenizer.from_pretrained("{MODEL}")
rows = rows.map(lambda row: words(row["text"]))
with open(sys.argv[2] + "/rank" + os.environ["SLURM_PROCID"], "w") as out:
    print(model.config.hidden_size, len(rows[0]["input_ids"]), rows.cache_files[0]["filename"][:14], file=out)
"""
EMBED = """
import os, sys, huggingface_hub, transformers
weights = os.path.realpath(huggingface_hub.hf_hub_download(sys.argv[1], "model.safetensors"))
print("size", transformers.AutoModel.from_pretrained(sys.argv[1]).config.hidden_size, weights)
"""


@pytest.fixture(scope="module")
def hf_home(cluster):
    """The nodes have no network, so the model is downloaded outside."""
    home = trees.write(cluster.home("project"), {"rows.csv": "text\nhello world\n"}) / "hf"
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    download = [BIN / "hf", "download", "--cache-dir", home / "hub", MODEL, *files]
    subprocess.run(download, check=True)
    cluster.give(home)
    cluster.shell(f"HF_HOME=/project/hf HF_HUB_OFFLINE=1 {BIN}/python -c '{LOAD}'")
    trees.write(cluster.home(), {"finetune.py": FINETUNE, "embed.py": EMBED})
    return home


def test_hugging_face_finds_its_model_and_data_by_name(cluster, hf_home):
    before = trees.describe(hf_home)
    job = submit(cluster, "finetune.py")
    finish(job)
    saved = trees.read_dest(cluster.home() / "results" / job.id)
    assert saved == dict.fromkeys(["rank0", "rank1"], "384 4 /local/scratch\n")
    assert trees.describe(hf_home) == before


def test_one_hugging_face_model_from_its_usual_cache(cluster, hf_home):
    cluster.shell("mkdir -p .cache/huggingface; cp -a /project/hf/hub .cache/huggingface")
    size, weights = re.search(r"size (\d+) (.*)", finish(submit(cluster, "embed.py"))).groups()
    assert size == "384" and weights.startswith("/local/cache/alice/")


SNAKEFILE = """
rule last:
    input: "first", "middle"
    output: "last"
    shell: "echo half >{output}; until [ -e ~/go ]; do sleep 0.1; done; cat {input} >>{output}"
rule middle:
    output: temp("middle")
    shell: "echo middle >{output}"
rule first:
    output: "first"
    shell: "echo first >{output}; pwd >>~/rule-runs"
"""


def test_snakemake_is_killed_and_the_next_job_runs_what_is_left(cluster):
    flow = trees.write(cluster.home() / "flow", {"Snakefile": SNAKEFILE})
    cluster.give(flow)
    first = submit(cluster, "snakemake --cores", "flow", [("10m", "1s")])
    wait_until((flow / "last").exists, "half of an output to be saved")
    cluster.kill_at_once(cluster.pids(first.field("BatchHost")))
    assert first.wait() == "FAILED"

    (cluster.home() / "go").touch()
    finish(submit(cluster, "snakemake --cores", "flow"))
    assert (flow / "last").read_text() == "half\nfirst\nmiddle\n"
    assert not (flow / "middle").exists()
    assert "Nothing to be done" in finish(submit(cluster, "snakemake --cores", "flow"))
    (run,) = (cluster.home() / "rule-runs").read_text().splitlines()
    assert run.startswith("/local/scratch/alice/")


def test_snakemakes_slurm_executor_runs_each_rule_in_its_jobs_scratch(cluster):
    # This cluster has no accounting, and the plugin would first ask after its jobs in 40 s.
    profile = "slurm-status-command: squeue\nslurm-init-seconds-before-status-checks: 2\n"
    files = {"reads/a.txt": "2\n1\n", "reads/b.txt": "4\n3\n", "profiles/default/config.yaml": profile}
    files["Snakefile"] = manual.listing("docs/recipes.md", "rule sort")
    cluster.give(flow := trees.write(cluster.home() / "rules", files))
    line = manual.example("docs/recipes.md", "snakemake --executor")
    cluster.shell(f"cd rules; PATH=$PATH:{BIN}; {line.strip()} --slurm-keep-successful-logs")
    assert trees.read(flow / "sorted") == {"a.txt": "1\n2\n", "b.txt": "3\n4\n"}
    logs = "".join(trees.read(flow / ".snakemake/slurm_logs").values())
    assert logs.count("scratch: saved /local/scratch/alice/") == 2, logs


LOGS = """
import os, sys, time
from torch.utils.tensorboard import SummaryWriter
writer = SummaryWriter(sys.argv[2])
for step in range(3):
    writer.add_scalar("loss", 1 / (step + 1), step)
    writer.flush()
    print("step", step, flush=True)
    while not os.path.exists(f"seen-{step}"):
        time.sleep(0.1)
"""
STEPS = """
import json, urllib.request
url = "http://localhost:6006/data/plugin/scalars/scalars?run=.&tag=loss"
print([step for _, step, _ in json.load(urllib.request.urlopen(url))])
"""


def test_tensorboard_on_the_login_host_shows_a_running_jobs_steps(cluster):
    trees.write(cluster.home(), {"train.py": LOGS})
    job = submit(cluster, "--logs")
    line = manual.example("docs/recipes.md", "tensorboard --logdir").strip()
    server = cluster.shell(f"PATH={BIN}:$PATH; {line} </dev/null &>tensorboard.log & echo $!").stdout.split()

    def shown():
        return cluster.shell("python", stdin=STEPS, check=False).stdout.strip()

    for step in range(3):
        job.wait_for(f"step {step}")
        cluster.shell(f"scratch save {job.id}")  # In place of the wait for --every.
        wait_until(lambda: shown() == str(list(range(step + 1))), f"step {step} to be shown")  # noqa: B023
        (cluster.home() / f"seen-{step}").touch()
    finish(job)
    cluster.kill("TERM", server)


def test_slurms_warning_of_the_time_limit_leads_to_a_requeue(cluster):
    trees.write(cluster.home(), {"long.py": manual.LONG})
    # Slurm looks at limits every 30 s, and may warn up to a minute early.
    job = cluster.submit(manual.REQUEUES_ITSELF.replace("24:00:00", "3").replace("@600", "@110"))
    job.wait_for("scratch: saved", timeout=150)
    job.restart()
    finish(job)
    saved = trees.read_dest(cluster.home() / "results" / job.id)
    assert saved == {"state": "first half, second half", "done": ""}


# A Python with no more than it needs to start. A sandbox, since users of a test machine may lack /dev/fuse.
IMAGE = """
set -e; mkdir -p box/{dev,etc,home,proc,sys,tmp,var/tmp}; touch box/etc/{passwd,group,in-image}
library=$(/usr/bin/python3 -c 'import os; print(os.path.dirname(os.__file__))')
cp -rL --parents /bin/sh /usr/bin/python3 $library/{os.py,encodings} \\
    $(ldd /bin/sh /usr/bin/python3 | grep -o '/[^ ]*\\.so[^ ]*' | sort -u) box
ln -s python3 box/usr/bin/python
apptainer build --sandbox tools.sif box
"""
IN_IMAGE = """
import os, sys
os.makedirs(sys.argv[4], exist_ok=True)
open(os.environ["TMPDIR"] + "/temporary", "w").close()
with open(sys.argv[4] + "/rank" + os.environ["SLURM_PROCID"], "w") as out:
    print(os.path.exists("/etc/in-image"), open(sys.argv[2] + "/a.jpg").read(), file=out)
"""


@pytest.mark.skipif(not APPTAINER.exists(), reason="needs Apptainer, which is installed with micromamba")
@pytest.mark.parametrize("changes", [[], [("--in ", "--cache-in ")]], ids=["as written", "cached"])
def test_apptainer_starts_from_the_cached_image_on_two_nodes(cluster, changes):
    if not (image := cluster.home("project") / "tools.sif").exists():
        cluster.shell(f"PATH=$PATH:{APPTAINER}\n{IMAGE}")
        (cluster.home() / "tools.sif").rename(image)
    trees.write(cluster.home(), {"train.py": IN_IMAGE})
    finish(job := submit(cluster, "apptainer exec", changes=changes, programs=APPTAINER))
    saved = trees.read_dest(cluster.home() / "results" / job.id)
    assert saved == dict.fromkeys(["rank0", "rank1"], "True a\n")


# As the browser does: make a notebook in the folder that is open, start its kernel, and run a cell.
BROWSER = """
import asyncio, json, sys, urllib.request, tornado.websocket
port, token = sys.argv[1:]
def post(route, **body):
    url = f"http://localhost:{port}/api/{route}?token={token}"
    return json.load(urllib.request.urlopen(url, json.dumps(body).encode()))
async def run(code):
    notebook = post("contents", type="notebook")["path"]
    kernel = post("sessions", path=notebook, type="notebook")["kernel"]["id"]
    url = f"ws://localhost:{port}/api/kernels/{kernel}/channels?token={token}"
    channels = await tornado.websocket.websocket_connect(url)
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "1", "version": "5.3"}
    cell = {"header": header, "parent_header": {}, "metadata": {}, "content": {"code": code, "silent": False}}
    await channels.write_message(json.dumps({**cell, "channel": "shell"}))
    while json.loads(await channels.read_message())["msg_type"] != "execute_reply":
        pass
asyncio.run(run("import os, pathlib; pathlib.Path('where').write_text(os.getcwd())"))
"""


def test_a_jupyter_notebook_and_its_files_outlast_the_session(cluster):
    job = submit(cluster, "jupyter lab", programs=JUPYTER)
    job.wait_for("/lab?token=")
    port, token = re.search(r":(\d+)/lab\?token=(\w+)", job.output).groups()
    cluster.on(job.field("BatchHost"), f"{JUPYTER}/python - {port} {token}", stdin=BROWSER)
    cluster.shell(f"scancel {job.id}")
    assert job.wait() == "CANCELLED"
    saved = trees.read_dest(cluster.home() / "ondemand-work" / job.id)
    assert saved.get("where") == f"/local/scratch/alice/{job.id}/work", job.output
    assert json.loads(saved["Untitled.ipynb"])["nbformat"] == 4

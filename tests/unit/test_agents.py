"""The protocol between the caller and its agents, in this process and in one process for each node."""

import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import pytest

from slurm_scratch import __version__
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.staging.agents import server
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Worker
from tests.rigs.agents import LocalProcesses


class Pair(NamedTuple):
    data: bytes
    kind: Literal["a", "b"]


class Fields(TypedDict):
    pair: Pair | None
    numbers: tuple[int, ...]


@dataclasses.dataclass
class Parcel:
    fields: dict[int, Fields]
    names: set[str]
    worker: type[Worker]


class Probe(Worker):
    def echo(self, parcel: Parcel, *, times: int = 1) -> list[Parcel]:
        return [parcel] * times

    def unsendable(self) -> object:
        return object()

    def touch(self, path: str) -> None:
        Path(path).write_text(self.node.name)

    def fail(self, nodes: list[str]) -> str:
        if self.node.name in nodes:
            raise ScratchError("no room", "make some")
        return "fine"

    def misuse(self) -> None:
        error = UsageError("mistyped", "retype it")
        error.word = "a\udcff"
        raise error

    def wait_for(self, path: str) -> None:
        while not os.path.exists(path):
            time.sleep(0.01)


def local(tmp_path, stall_timeout=60, prepare=lambda _: None, **options):
    roots = {node: tmp_path / node for node in ("n1", "n2", "n3")}
    for root in roots.values():
        root.mkdir()
    launcher = LocalProcesses(roots, prepare)
    return Agents(None, stall_timeout, launcher=launcher, **options), launcher


@pytest.fixture(params=["in process", "processes"])
def agents(request, tmp_path):
    with Agents(None, 60) if request.param == "in process" else local(tmp_path)[0] as agents:
        yield agents


def test_arguments_and_results_keep_their_types_and_keywords(agents):
    fields = {
        7: {"pair": Pair(bytes(range(256)) * 50, "b"), "numbers": (1, 2)},
        8: {"pair": None, "numbers": ()},
    }
    parcel = Parcel(fields, {"a\udcff\n", ""}, Probe)
    results = agents.call(Probe.echo, parcel, times=2)
    assert results == {node: [parcel, parcel] for node in agents.nodes}
    assert all(type(result[0].fields[7]["pair"]) is Pair for result in results.values())


def test_what_json_cannot_carry_fails_on_one_node_as_on_many(agents):
    with pytest.raises(ScratchError, match="cannot be sent"):
        agents.call(Probe.unsendable)


def test_each_local_agent_has_a_root_of_its_own(tmp_path):
    with local(tmp_path)[0] as agents:
        agents.on(["n1", "n3"]).call(Probe.touch, f"{LocalProcesses.ROOT}/mark")
    assert {path.parent.name: path.read_text() for path in tmp_path.glob("*/mark")} == {
        "n1": "n1",
        "n3": "n3",
    }


def test_failures_are_folded_and_the_other_nodes_answer(tmp_path):
    agents, launcher = local(tmp_path)
    with agents:
        with pytest.raises(ScratchError, match=r"^n\[2-3\]: no room$") as raised:
            agents.call(Probe.fail, ["n2", "n3"])
        assert raised.value.hint == "make some"
        os.kill(launcher.pids["n3"], signal.SIGKILL)
        results, failures = agents.on().try_call(Probe.fail, [])
        assert results == {"n1": "fine", "n2": "fine"} and str(failures["n3"]) == "the agent ended"


def test_a_node_with_another_release_is_named_and_given_no_call(tmp_path):
    def relabel(node):
        if node == "n2":
            server.__version__ = "99.0"

    with local(tmp_path, prepare=relabel)[0] as agents, pytest.raises(ScratchError) as raised:
        agents.call(Probe.touch, f"{LocalProcesses.ROOT}/mark")
    assert str(raised.value) == f"n2: it has slurm-scratch 99.0, but this command is {__version__}"
    assert not (tmp_path / "n2/mark").exists()


def test_an_error_keeps_its_kind_and_its_attributes(agents):
    with pytest.raises(UsageError, match="mistyped") as raised:
        agents.call(Probe.misuse)
    assert (raised.value.hint, raised.value.word) == ("retype it", "a\udcff")


def test_a_stalled_channel_warns_then_fails_alone_and_comes_back(tmp_path, capfd):
    with local(tmp_path, stall_timeout=2, warn_after=0.2)[0] as agents:
        stalled, failures = agents.channel(), {}
        waiter = threading.Thread(
            target=lambda: failures.update(stalled.on(["n2"]).try_call(Probe.wait_for, f"{tmp_path}/go")[1])
        )
        waiter.start()
        while waiter.is_alive():
            assert agents.call(Probe.fail, []) == dict.fromkeys(agents.nodes, "fine")
            waiter.join(0.1)
        assert str(failures["n2"]) == "nothing has moved for 2s"
        assert "n2: nothing has moved for" in capfd.readouterr().err
        assert list(stalled.on().try_call(Probe.fail, [])[1]) == ["n2"]
        (tmp_path / "go").touch()
        while stalled.on().try_call(Probe.fail, [])[1]:
            time.sleep(0.01)


def test_the_callers_own_wait_has_the_same_limit():
    with Agents(None, 0.1) as agents, pytest.raises(ScratchError, match="nothing has moved"):
        agents.here("waiting", lambda: time.sleep(20))


def test_debug_tells_the_steps_on_stderr_and_leaves_stdout_alone(scratch):
    (scratch.home / "data").write_bytes(bytes(100_000))
    quiet = scratch("stage-in", "--to=a", "data")
    scratch.env["SCRATCH_DEBUG"] = "1"
    told = scratch("stage-in", "--to=b", "data")
    assert "debug" not in quiet.stderr and told.stdout == f"{scratch.dir}/b/data\n"
    assert "transport: local, as" in told.stderr and "100,000 bytes; waited for " in told.stderr


def test_a_signal_that_lands_in_a_message_gives_no_traceback():
    code = """if True:
        import io, signal, sys
        from slurm_scratch.cli import staging
        from slurm_scratch.text import say
        class Signalled(io.FileIO):
            def write(self, data):
                Signalled.write = io.FileIO.write
                signal.raise_signal(signal.SIGTERM)
        sys.stderr = io.TextIOWrapper(io.BufferedWriter(Signalled(2, "w")))
        staging._tidy_up_on_signals()
        say("something")
    """
    done = subprocess.run([sys.executable, "-c", code], check=False, capture_output=True, text=True)
    assert done.returncode == 128 + signal.SIGTERM and "Traceback" not in done.stderr, done.stderr


@pytest.mark.parametrize("delay", [0, 0.2], ids=["idle", "threads are slow to start"])
def test_a_signal_that_lands_in_a_finalizer_still_ends_the_command(delay):
    code = f"""if True:
        import signal, threading, time
        start, delays = threading.Thread.start, iter([{delay}])
        threading.Thread.start = lambda thread: (start(thread), time.sleep(next(delays, 0)))
        from slurm_scratch.cli import staging
        class Finalized:
            def __del__(self):
                signal.raise_signal(signal.SIGTERM)
        staging._tidy_up_on_signals()
        Finalized()
        time.sleep(20)
    """
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 128 + signal.SIGTERM

"""Stage-in to several nodes, with an agent process for each and the relay on loopback."""

import contextlib
import fcntl
import io
import os
import random
import socket
import tarfile
import threading
import time

import pytest

from slurm_scratch import debug
from slurm_scratch.config import Config, Staging
from slurm_scratch.config.parse import parse
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import frames, page_cache
from slurm_scratch.staging.files.frames import Piece
from slurm_scratch.staging.files.manifest import FILE, Entry
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.parallel import Growing
from slurm_scratch.staging.stage_in import doubts, visibility
from slurm_scratch.staging.stage_in.caller import StageIn, StageInOptions
from slurm_scratch.staging.transports import dialing, networks
from slurm_scratch.staging.transports.dialing import Listener, Terms
from slurm_scratch.staging.transports.link import Link
from slurm_scratch.staging.transports.networks import Address, Endpoint
from slurm_scratch.staging.transports.ring import Ring
from slurm_scratch.units import GiB, MiB
from tests.rigs import trees
from tests.rigs.agents import LocalProcesses

LOOPBACK = Address("lo", "127.0.0.1")
TERMS = Terms("secret", GiB, 60)


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Stages a source with new agents, and returns the report and each node's copy."""
    for lookup in "getaddrinfo", "gethostbyname", "gethostname":
        monkeypatch.delattr(socket, lookup)
    (tmp_path / "caller").mkdir()
    monkeypatch.chdir(tmp_path / "caller")

    def stage(source, count=3, prepare=lambda _: None, settings=None, **options):
        roots = {f"n{number}": tmp_path / f"n{number}" for number in range(1, count + 1)}
        for root in roots.values():
            root.mkdir(exist_ok=True)
        with Agents(None, 60, launcher=LocalProcesses(roots, prepare)) as agents:
            config = Config(staging=settings or Staging())
            (staged,) = StageIn(agents, LocalProcesses.ROOT, config, StageInOptions(**options)).stage(
                [str(source)]
            )
        return staged, [root / staged.path.rpartition("/")[2] for root in roots.values()]

    return stage


@pytest.fixture
def large(tmp_path):
    rng = random.Random(1)
    return trees.write(
        tmp_path / "large", {"a": rng.randbytes(17 * MiB + 1), "b/c": "c", "d": rng.randbytes(MiB - 1)}
    )


def are_copies(copies, source):
    return [trees.describe(copy) for copy in copies] == [trees.describe(source)] * len(copies)


@pytest.mark.parametrize(("via", "count", "readers"), [("relay", 2, 16), ("relay", 5, 2), ("direct", 3, 2)])
def test_every_node_gets_the_tree_and_a_repeat_only_what_it_lacks(stage, large, via, count, readers):
    trees.make_random(large / "random", count)
    staged, copies = stage(large, count, settings=Staging(readers=readers), via=via)
    assert staged.via == via and are_copies(copies, large)
    (copies[-1] / "d").unlink()
    assert stage(large, count, via=via)[0].copied_files == 1 and are_copies(copies, large)


@pytest.mark.parametrize(("cpus", "readers"), [(4, 1), (4, 3), (64, 3), (4, 0)])
def test_a_node_with_more_processors_uses_more_lanes(stage, large, tmp_path, monkeypatch, cpus, readers):
    def lanes(self, count, real=Link.lanes):
        (tmp_path / f"lanes-{count}").touch()
        return real(self, count)

    monkeypatch.setattr(Link, "lanes", lanes)
    monkeypatch.setattr(parallel, "cpus", lambda: cpus)
    monkeypatch.setattr(visibility, "seeing", lambda _, nodes, *__: nodes[:readers])
    assert are_copies(stage(large, via="relay")[1], large)
    assert {path.name for path in tmp_path.glob("lanes-*")} == {"lanes-1", f"lanes-{min(cpus - 1, 8)}"}


@pytest.mark.parametrize("readers", [0, 3])
def test_lanes_carry_small_and_sparse_files_and_stop_at_a_failure(stage, large, monkeypatch, readers):
    def check(self, entry, *rest, real=Tree.check):
        if entry.path == b"d":
            raise ScratchError("d is unreadable")
        real(self, entry, *rest)

    monkeypatch.setattr(parallel, "cpus", lambda: 4)
    monkeypatch.setattr(page_cache, "allowance", lambda _: MiB)
    monkeypatch.setattr(visibility, "seeing", lambda _, nodes, *__: nodes[:readers])
    trees.write(large, {f"small/{number}": str(number) * 999 for number in range(600)})
    with open(large / "sparse", "wb") as file:
        for start in range(0, 40 * MiB, 9 * MiB + 1):
            os.pwrite(file.fileno(), b"x" * 2 * MiB, start)
        file.truncate(50 * MiB)
    with monkeypatch.context() as patch, pytest.raises(ScratchError, match="d is unreadable"):
        patch.setattr(Tree, "check", check)
        stage(large, via="relay")
    copies = stage(large, via="relay")[1]
    assert are_copies(copies, large)
    assert all((copy / "sparse").stat().st_blocks * 512 < 20 * MiB for copy in copies)


@pytest.mark.parametrize("via", ["auto", "relay"])
def test_a_few_kilobytes_need_no_port_unless_the_relay_is_asked_for(stage, tmp_path, monkeypatch, via):
    source = trees.write(tmp_path / "small", {"a": random.Random(1).randbytes(60_000), "b/c": "", "d": "d"})
    if via == "auto":
        monkeypatch.delattr(socket, "create_server")
    staged, copies = stage(source, via=via)
    assert staged.via == via.replace("auto", "srun") and are_copies(copies, source)


def test_a_large_file_with_few_blocks_does_not_go_through_srun(stage, tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(MiB)
    assert stage(tmp_path / "sparse")[0].via == "relay"


def test_blocks_go_past_a_full_page_cache(stage, large, tmp_path, monkeypatch):
    def pwrite(fd, data, offset, real=os.pwrite):
        written = real(fd, data, offset)
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            (tmp_path / "direct").touch()
        return written

    monkeypatch.setattr(page_cache, "allowance", lambda _: 2 * MiB)
    monkeypatch.setattr(parallel, "cpus", lambda: 4)
    monkeypatch.setattr(os, "pwrite", pwrite)
    (large / "a").chmod(0o444)
    assert are_copies(stage(large, via="relay")[1], large)
    try:
        os.close(os.open(large / "d", os.O_DIRECT))
    except OSError:
        pytest.skip("this filesystem has no O_DIRECT")
    assert (tmp_path / "direct").exists()


def test_a_large_hole_is_relayed_as_a_hole(stage, tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(60 * GiB)
        file.write(b"middle")
        file.truncate(100 * GiB)
    for copy in stage(tmp_path / "sparse")[1]:
        with open(copy, "rb") as file:
            assert (file.seek(60 * GiB), file.read(7), file.seek(0, 2)) == (60 * GiB, b"middle\0", 100 * GiB)
        assert copy.stat().st_blocks < 2048


def test_an_archive_keeps_its_order_and_is_passed_on_even_under_direct(stage, tmp_path, capfd):
    versions = [random.Random(seed).randbytes(3 * MiB) for seed in range(3)]
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for content in versions:
            member = tarfile.TarInfo("f")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    staged, copies = stage(tmp_path / "a.tar", extract=True, via="direct")
    assert staged.via == "relay" and all((copy / "f").read_bytes() == versions[-1] for copy in copies)
    assert "--via direct is for files and directories on disk" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("link", "settings", "via", "why"),
    [
        (1, Staging(), "direct", "a link carries 1 B/s"),
        (1e15, Staging(), "relay", "direct must be 2 times as fast"),
        (1, Staging(readers=2), "relay", "3 nodes are more than may read at once"),
        (1, Staging(via="relay"), "relay", "staging.via says so"),
        (1e15, Staging(via="direct"), "direct", "staging.via says so"),
    ],
)
def test_auto_goes_by_the_figures_and_the_sites_limits(
    stage, large, monkeypatch, capfd, link, settings, via, why
):
    monkeypatch.setattr(debug, "is_on", True)
    monkeypatch.setattr(Link, "answer_gauge", lambda self, real=Link.answer_gauge: real(self) and link)
    staged, copies = stage(large, settings=settings)
    assert staged.via == via and are_copies(copies, large)
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "transport: " in line]
    assert f"transport: {via}, as " in line and why in line


def test_measuring_reads_nothing_twice(stage, large, tmp_path, monkeypatch):
    def pieces(self, span, file, real=Tree.pieces):
        with open(tmp_path / "reads", "a") as log:
            print(span.end - span.start, file=log)
        return real(self, span, file)

    monkeypatch.setattr(Tree, "pieces", pieces)
    monkeypatch.setattr(Link, "answer_gauge", lambda self, real=Link.answer_gauge: real(self) and 1e15)
    assert stage(large)[0].bytes == sum(map(int, (tmp_path / "reads").read_text().split()))


def test_direct_fails_where_a_node_cannot_see_the_source_unless_it_is_only_the_sites_default(stage, large):
    def blind(node):
        if node == "n2":
            visibility.Tree = lambda _: Tree(".")

    with pytest.raises(ScratchError, match="n2 cannot see the same"):
        stage(large, prepare=blind, via="direct")
    staged, copies = stage(large, prepare=blind, settings=Staging(via="direct"))
    assert staged.via == "relay" and are_copies(copies, large)


def test_a_clone_with_the_same_inode_and_times_is_not_taken_for_the_source(tmp_path, large, monkeypatch):
    def clone(node):
        if node == "n2":
            visibility.Tree = lambda _: Tree(str(tmp_path))

    monkeypatch.setattr(visibility, "_sight", lambda _: visibility.Sighting((1, 2, 3, 4), ""))
    with Agents(None, 60, launcher=LocalProcesses({"n1": tmp_path, "n2": tmp_path}, clone)) as agents:
        assert visibility.seeing(agents, agents.nodes, Tree(str(large)), False) == ["n1"]


def test_local_agents_listen_on_loopback_alone(tmp_path):
    with Agents(None, 60, launcher=LocalProcesses({"n1": tmp_path})) as agents:
        assert agents.is_on_this_host
        (endpoint,) = agents.call(Ring.listen, ["n1"], TERMS, (), ["127.0.0.1/32"])["n1"]
    assert endpoint[:2] == LOOPBACK


NODE = [
    Address(*text.split())
    for text in (
        *("lo 127.0.0.1", "lo ::1", "eth0 10.1.0.7", "eth0 2001:db8::7", "eth0 fe80::7", "ib0 10.2.0.7"),
        *("hsn0 2001:db8:1::7", "idrac 169.254.1.2"),
    )
]


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ([], "10.1.0.7 10.2.0.7 2001:db8:1::7"),
        (["ib0"], "10.2.0.7"),
        (["hsn*", "10.2.0.0/16"], "10.2.0.7 2001:db8:1::7"),
        (["2001:db8::/64"], "2001:db8::7"),
    ],
)
def test_which_addresses_are_used(allowed, expected):
    assert [address.ip for address in networks.usable(NODE, allowed)] == expected.split()


def test_a_node_that_is_not_on_the_sites_network_listens_nowhere():
    with pytest.raises(ScratchError, match="no address is on ib1"):
        networks.usable(NODE, ["ib1"])


def test_an_address_that_several_nodes_have_is_dropped_unless_they_are_one_host():
    docker, one, two = (Endpoint("", ip, 1) for ip in ("172.17.0.1", "10.1.0.1", "10.1.0.2"))
    assert networks.distinct({"a": [docker, one], "b": [docker, two]}) == {"a": [one], "b": [two]}
    assert networks.distinct({"a": [one], "b": [one]}) == {"a": [one], "b": [one]}


def test_the_config_takes_interfaces_and_subnets():
    given = parse(b"staging:\n  network: [ib0, 'hsn*', 10.2.3.4/16, 'FD00::/8']", "c")
    assert given["staging"]["network"] == ["ib0", "hsn*", "10.2.0.0/16", "fd00::/8"]
    for bad in "10.2.0.0", "10.2.0.0/33", "ib0,ib1", "ib0 ib1", "10.2.*", "fd00::1":
        with pytest.raises(UsageError, match="neither an interface nor a subnet"):
            parse(f"staging:\n  network: {bad}".encode(), "c")


@contextlib.contextmanager
def listening(terms=TERMS):
    with contextlib.closing(Listener([LOOPBACK], (), terms, [1])) as listener:
        yield listener, listener.endpoints[0]


def test_a_link_needs_the_secret_and_a_proof_is_good_once():
    with listening() as (_, endpoint):
        with pytest.raises(ScratchError, match="cannot connect to n2"):
            dialing.dial("n2", endpoint, TERMS._replace(secret="other"), 1)
        dialing.dial("n2", endpoint, TERMS, 1).close()
        with pytest.raises(ScratchError, match="cannot connect to n2"):
            dialing.dial("n2", endpoint, TERMS, 1)


def test_a_link_outlasts_its_patience_while_the_peer_only_waits_for_storage():
    terms = TERMS._replace(patience=0.5)
    frame = frames.encode([Piece(Entry(0, FILE, 0o644, MiB, MiB, 1, 1, -1, b"f"), 0, MiB, bytes(MiB))])
    with listening(terms) as (listener, endpoint):
        sender, receiver = dialing.dial("n2", endpoint, terms, 1), listener.link(1, "n1")
    thread = threading.Thread(target=lambda: [sender.send(each) for each in [frame] * 200 + [None]])
    thread.start()
    for _ in range(35):  # Keepalive would have given up after three seconds.
        time.sleep(0.1)
        sender.check()
    assert thread.is_alive() and sum(1 for _ in receiver.frames()) == 200
    thread.join()
    sender.close()
    receiver.close()


@pytest.mark.parametrize("via", ["relay", "direct"])
@pytest.mark.parametrize("event", ["touched", "rewritten", "rewritten and interrupted"])
def test_a_hard_linked_file_whose_ctime_moves_midway_is_compared(stage, large, monkeypatch, via, event):
    def interrupt(*_):
        raise ScratchError("interrupted")

    is_rewritten = "rewritten" in event
    file, real = large / "a", Tree.check
    os.link(file, large.parent / "other")
    before = file.stat()

    def check_and_meddle(self, entry, *arguments):
        real(self, entry, *arguments)
        if entry.path == b"a" and not os.path.exists(large.parent / "done"):
            (large.parent / "done").touch()
            time.sleep(0.02)
            with open(file, "r+b") as opened:
                opened.write(b"new" * (before.st_size // 3) if is_rewritten else b"")
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    monkeypatch.setattr(Tree, "check", check_and_meddle)
    monkeypatch.setattr(Tree, "plan", lambda self, spans, *_: (self._tasks(spans, 1, Growing()), 1))
    with monkeypatch.context() as patch:
        if "interrupted" in event:
            patch.setattr(doubts, "settle", interrupt)
        with (
            pytest.raises(ScratchError, match=r"large/a changed|interrupted")
            if is_rewritten
            else contextlib.nullcontext()
        ):
            stage(large, 1, via=via)
    assert are_copies(stage(large, 2, via=via)[1], large)

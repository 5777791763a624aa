"""s3:// sources, through the real command, against a server on loopback."""

import datetime
import gzip
import hashlib
import io
import itertools
import json
import random
import socket
import subprocess
import tarfile
import threading
import types
import zipfile

import pytest
from moto.core import enable_iam_authentication
from moto.server import create_backend_app

import slurm_scratch
from slurm_scratch.staging.sources.s3 import bucket as requests
from tests.rigs import s3, trees
from tests.rigs.cluster import wait_until

LARGE = random.Random(1).randbytes(20_000_003)
_names = (f"bucket-{number}" for number in itertools.count())


class Bucket:
    def __init__(self, server):
        self.server, self.name = server, next(_names)
        self.url = f"s3://{self.name}"
        server.client.create_bucket(Bucket=self.name)

    def put(self, objects, **options):
        for key, body in objects.items():
            self.server.client.put_object(Bucket=self.name, Key=key, Body=body, **options)
        self.server.requests.clear()


@pytest.fixture(scope="module")
def running():
    with s3.Server() as server:
        yield server


@pytest.fixture
def server(running, scratch):
    running.meddle = lambda request: None
    scratch.env |= s3.environment(running.url)
    return running


@pytest.fixture
def bucket(server):
    return Bucket(server)


def refused(scratch, *arguments, status=1):
    """The message, which must hold no credential. Nothing may appear in scratch."""
    done = scratch("stage-in", *arguments, status=status)
    assert s3.KEY_ID not in done.stderr and s3.SECRET not in done.stderr
    assert (done.stdout, list(scratch.dir.glob("[!.]*"))) == ("", [])
    return done.stderr


def test_a_prefix_is_not_mixed_with_names_that_start_alike(scratch, bucket):
    bucket.put({"sets/train/a": "a", "sets/train/x/b": "b", "sets/train2/c": "c", "sets/train.txt": "d"})
    assert scratch("stage-in", f"{bucket.url}/sets/train/").stdout == f"{scratch.dir}/train\n"
    assert trees.read(scratch.dir / "train") == {"a": "a", "x/b": "b"}


def test_a_whole_bucket_and_a_single_object(scratch, bucket):
    bucket.put({"a b+.txt": "a", "a b+.txt.old": "old", "empty": ""})
    scratch("stage-in", bucket.url, f"{bucket.url}/a b+.txt", f"{bucket.url}/empty")
    assert trees.read(scratch.dir / bucket.name) == {"a b+.txt": "a", "a b+.txt.old": "old", "empty": ""}
    assert [(scratch.dir / name).read_text() for name in ("a b+.txt", "empty")] == ["a", ""]


def test_a_large_object_is_read_once_in_ranges_that_overlap_in_time(scratch, server, bucket):
    bucket.put({"model/weights": LARGE})
    all_three = threading.Barrier(3, timeout=60)
    server.meddle = lambda request: request.range and all_three.wait() and None
    scratch("stage-in", f"{bucket.url}/model")
    assert (scratch.dir / "model/weights").read_bytes() == LARGE
    assert (len(server.reads()), sum(read.size for read in server.reads())) == (3, len(LARGE))


def test_a_listing_of_several_pages(scratch, server, bucket):
    files = {f"{number % 7}/{number}": "" if number % 50 else str(number) for number in range(1100)}
    bucket.put({f"data/{name}": text for name, text in files.items()})
    scratch("stage-in", f"{bucket.url}/data")
    assert trees.read(scratch.dir / "data") == files
    assert sum("list-type" in request.query for request in server.requests) == 2


def test_folder_markers_become_directories(scratch, bucket):
    bucket.put({"data/": "", "data/empty/": "", "data/full/": "", "data/full/a": "a"})
    bucket.put({"data/bare": "", "data/bare.txt": "", "data/bare/b": "b"})
    scratch("stage-in", f"{bucket.url}/data")
    assert trees.read(scratch.dir / "data") == {"full/a": "a", "bare.txt": "", "bare/b": "b"}
    assert (scratch.dir / "data/empty").is_dir()


def test_odd_keys(scratch, bucket):
    names = ["a b", "a+b", "a%20b", "a%2Fb", "100%", "q?x=1&y#z", "é 数据", "back\\slash", "tab\there", "-rf"]
    names += ["<&>'\"", "~*[{^|`", "dot.", "...", "bell\x07", "$(true)"]
    bucket.put({f"odd one/{name}": name.encode() for name in names} | {"odd one/x//y": "y"})
    scratch("stage-in", f"{bucket.url}/odd one")
    assert trees.read(scratch.dir / "odd one") == {name: name for name in names} | {"x/y": "y"}


def test_an_object_is_stored_as_it_is_whatever_its_content_encoding(scratch, bucket):
    packed = gzip.compress(b"text" * 1000)
    bucket.put({"data/a.gz": packed, "data/\x07.gz": packed}, ContentEncoding="gzip")
    scratch("stage-in", f"{bucket.url}/data")
    assert [path.read_bytes() for path in (scratch.dir / "data").iterdir()] == [packed, packed]


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        (["bad/../../escape"], "would land outside the destination"),
        (["bad", "bad/below"], "bad is both a file and a directory"),
        (["bad/a", "bad//a"], "bad/a would be the name of two files"),
    ],
)
def test_keys_that_make_no_tree_are_refused_unless_left_out(scratch, bucket, keys, why):
    bucket.put({f"data/{key}": "text" for key in [*keys, "good"]})
    assert why in refused(scratch, f"{bucket.url}/data")
    scratch("stage-in", f"{bucket.url}/data", "--exclude", "bad")
    assert trees.read(scratch.dir / "data") == {"good": "text"}


def test_only_what_is_wanted_and_has_changed_is_read(scratch, server, bucket):
    bucket.put({"data/a.wav": "one", "data/x/b.wav": "two", "data/y/c.txt": "six"})
    scratch("stage-in", f"{bucket.url}/data", "--include", "*.wav")
    assert len(server.reads()) == 2 and not (scratch.dir / "data/y").exists()
    bucket.put({"data/a.wav": "new"})
    report = json.loads(scratch("stage-in", f"{bucket.url}/data", "--include", "*.wav", "--json").stdout)
    assert trees.read(scratch.dir / "data") == {"a.wav": "new", "x/b.wav": "two"}
    assert (report[0]["copied_files"], len(server.reads())) == (1, 1)


@pytest.fixture
def one_second(mocker):
    """Every object is written at the time that this returns."""
    moment = datetime.datetime(2024, 5, 6, 7, 8, 9)
    mocker.patch("moto.s3.models.utcnow", return_value=moment)
    return int(moment.replace(tzinfo=datetime.timezone.utc).timestamp())


def test_files_get_the_true_time_and_a_change_within_its_second_is_noticed(
    scratch, server, bucket, one_second
):
    bucket.put({"data/x.bam": "one", "data/x.bam.bai": "two", "single": "six"})
    sources = [f"{bucket.url}/data", f"{bucket.url}/single"]
    scratch("stage-in", *sources)
    assert {path.stat().st_mtime_ns for path in (scratch.dir / "data").iterdir()} == {one_second * 10**9}
    bucket.put({"data/x.bam": "new", "single": "ten"})
    scratch("stage-in", sources[0], "--include", "*.bai")
    for _ in range(2):
        scratch("stage-in", *sources)
        assert len(server.reads()) == 2
    assert trees.read(scratch.dir / "data") == {"x.bam": "new", "x.bam.bai": "two"}
    assert (scratch.dir / "single").read_text() == "ten"


def test_a_failed_copy_keeps_what_it_read_and_vouches_for_no_older_version(
    scratch, server, bucket, one_second
):
    bucket.put({"data/a": "old"})
    scratch("stage-in", f"{bucket.url}/data")
    bucket.put({"data/a": "new", "data/b": "b"})

    def refuse_a_after_b(request):
        if request.path.endswith("/a"):
            wait_until((scratch.dir / "data/b").exists, "b")
            return s3.refusal(403, "AccessDenied")
        return None

    server.meddle = refuse_a_after_b
    scratch("stage-in", f"{bucket.url}/data", status=1)
    server.meddle = lambda request: None
    server.requests.clear()
    scratch("stage-in", f"{bucket.url}/data")
    assert (trees.read(scratch.dir / "data"), len(server.reads())) == ({"a": "new", "b": "b"}, 1)


def test_a_zip_that_changes_within_its_second_is_noticed(scratch, bucket, one_second):
    for text in "old", "new":
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr(zipfile.ZipInfo("a"), text)
        bucket.put({"set.zip": packed.getvalue()})
        scratch("stage-in", "--extract", f"{bucket.url}/set.zip")
        assert trees.read(scratch.dir / "set") == {"a": text}


def test_a_new_cache_entry_reads_only_the_objects_that_changed(job, server, bucket, one_second):
    for objects in {"data/a": "old", "data/b": "b"}, {"data/a": "new"}:
        bucket.put(objects)
        job.next()
        job("stage-in", "--cache", f"{bucket.url}/data")
    assert (trees.read((job.dir / "data").resolve()), len(server.reads())) == ({"a": "new", "b": "b"}, 1)


def test_run_takes_a_prefix(scratch, bucket):
    bucket.put({"data/a": "text"})
    done = scratch("run", "--in", f"{bucket.url}/data", "--", "sh", "-c", 'cat "$LOCAL_SCRATCH/data/a"')
    assert done.stdout == "text"


@pytest.mark.parametrize("name", ["set.tar", "set.tar.gz", "set.zip"])
def test_an_archive_is_unpacked_straight_from_the_bucket(scratch, server, bucket, name):
    data = trees.write(scratch.home / "data", {"a": "a", "x/b": "b"})
    (data / "large").write_bytes(LARGE)
    packed = io.BytesIO()
    if name.endswith("zip"):
        with zipfile.ZipFile(packed, "w") as archive:
            for path in data.rglob("*"):
                archive.write(path, path.relative_to(data))
    else:
        with tarfile.open(fileobj=packed, mode="w:gz" if name.endswith("gz") else "w") as archive:
            archive.add(data, ".")
    bucket.put({name: packed.getvalue()})
    assert scratch("stage-in", "--extract", f"{bucket.url}/{name}").stdout == f"{scratch.dir}/set\n"
    subprocess.run(["diff", "-r", data, scratch.dir / "set"], check=True)
    assert sum(read.size for read in server.reads()) < packed.tell() + 100_000


@pytest.mark.parametrize("key", ["weights", "odd\t"])
@pytest.mark.parametrize("event", ["changed", "changed, and If-Match is ignored", "vanished"])
def test_an_object_that_changes_in_mid_read_is_not_staged(scratch, server, bucket, key, event):
    bucket.put({f"model/{key}": LARGE})

    def heedless(environ, respond):
        del environ["HTTP_IF_MATCH"]
        return server.moto(environ, respond)

    def meddle(request):
        if not request.range or request.range.startswith("bytes=0-"):
            return None
        if event == "vanished":
            server.client.delete_object(Bucket=bucket.name, Key=f"model/{key}")
        else:
            bucket.put({f"model/{key}": LARGE[::-1]})
        return heedless if "ignored" in event else None

    server.meddle = meddle
    assert f"{event.partition(',')[0]} while it was being copied" in refused(scratch, f"{bucket.url}/model")


@pytest.mark.parametrize("key", ["a", "odd\t"])
def test_a_busy_server_and_a_broken_connection_are_tried_again(scratch, server, bucket, key):
    bucket.put({f"data/{key}": "text" * 1000})

    def cut_off(environ, respond):
        yield b"".join(server.moto(environ, respond))[:100]
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)

    answers = iter([s3.refusal(500, "InternalError"), None, s3.refusal(503, "SlowDown"), cut_off])
    server.meddle = lambda request: next(answers, None)
    scratch("stage-in", f"{bucket.url}/data")
    assert trees.read(scratch.dir / "data") == {key: "text" * 1000}
    assert len(server.reads()) == 3


@pytest.mark.parametrize("key", ["weights", "odd\t"])
def test_a_range_that_is_cut_off_goes_on_from_where_it_got_to(scratch, server, bucket, key):
    bucket.put({f"model/{key}": LARGE[:8_000_000]})

    def cut_off(environ, respond):
        yield (body := b"".join(server.moto(environ, respond)))[:3_000_000]
        if len(body) > 3_000_000:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)

    server.meddle = lambda request: request.range and cut_off
    scratch.env["AWS_MAX_ATTEMPTS"] = "2"
    scratch("stage-in", f"{bucket.url}/model")
    assert (scratch.dir / "model" / key).read_bytes() == LARGE[:8_000_000]
    assert len(server.reads()) >= 3


@pytest.fixture
def here(scratch, server, mocker):
    """For the Python API, in this process."""
    mocker.patch.dict("os.environ", scratch.env, clear=True)


@pytest.mark.parametrize("slowed", ["list-type", "bytes="])
def test_a_minute_of_slowdown_is_waited_out_but_not_an_hour(here, server, bucket, mocker, slowed):
    bucket.put({"data/a": "a", "other/a": "a"})
    pauses = []
    mocker.patch.object(
        requests, "time", types.SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    )
    busy = s3.refusal(503, "SlowDown")
    server.meddle = lambda request: slowed in request.query + request.range and sum(pauses) < 65 and busy
    assert trees.read(slurm_scratch.stage_in(f"{bucket.url}/data")) == {"a": "a"}
    assert sum(pauses) >= 65 and len(pauses) < 20
    pauses.clear()
    server.meddle = lambda request: slowed in request.query + request.range and busy
    with pytest.raises(slurm_scratch.ScratchError, match="it answered 503 SlowDown"):
        slurm_scratch.stage_in(f"{bucket.url}/other")
    assert sum(pauses) < 101


def test_retries_are_bounded(scratch, server, bucket):
    bucket.put({"data/a": "a"})
    scratch.env["AWS_MAX_ATTEMPTS"] = "3"
    server.meddle = lambda request: request.range and s3.refusal(503, "SlowDown")
    assert "after 3 attempts: it answered 503 SlowDown" in refused(scratch, f"{bucket.url}/data")
    assert len(server.reads()) == 3


def test_a_signal_ends_a_read_that_hangs(scratch, server, bucket):
    bucket.put({"model/weights": LARGE})
    asked, over = threading.Event(), threading.Event()
    server.meddle = lambda request: request.range and (asked.set() or over.wait(100)) and None
    with scratch.start("stage-in", f"{bucket.url}/model") as child:
        assert asked.wait(60)
        child.terminate()
        stderr = child.communicate()[1]
    over.set()
    assert (child.returncode, stderr.splitlines()[-1]) == (143, "scratch: interrupted")
    assert not (scratch.dir / "model").exists()


def test_a_server_that_is_down(scratch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{not_listening.getsockname()[1]}"
        scratch.env |= s3.environment(f"http://{host}") | {"AWS_MAX_ATTEMPTS": "2"}
        assert f"at {host} after 2 attempts: the connection failed" in refused(scratch, "s3://bucket/data")


def test_an_empty_prefix_and_a_missing_bucket(scratch, bucket):
    assert f"there is nothing in {bucket.url}" in refused(scratch, bucket.url)
    bucket.put({"data2/a": "a"})
    assert f"there is nothing at {bucket.url}/data\n" in refused(scratch, f"{bucket.url}/data")
    assert "has no bucket absent" in refused(scratch, "s3://absent/data")


@pytest.mark.parametrize(
    "url",
    [
        "s3://",
        "s3:///data",
        "s3://a b/c",
        f"s3://{s3.KEY_ID}:{s3.SECRET}@b/c",
        "s3://b/\udcff",
        "s3://host:9000/b",
    ],
)
def test_a_malformed_url_is_wrong_usage(scratch, server, url):
    assert "hint:" in refused(scratch, url, status=2)


def test_unknown_credentials_are_refused_at_once(scratch, server, bucket):
    bucket.put({"data/a": "a"})
    with enable_iam_authentication():
        assert "is denied (InvalidAccessKeyId)" in refused(scratch, f"{bucket.url}/data")
    assert [request.method for request in server.requests] == ["GET", "HEAD"]


@pytest.mark.parametrize(
    ("status", "code", "why"),
    [
        (403, "AccessDenied", "data/a is denied (AccessDenied)"),
        (400, "ExpiredToken", "data/a is denied (ExpiredToken)"),
        (403, "InvalidObjectState", "data/a is in archival storage"),
        (400, "InvalidArgument", "answered 400 InvalidArgument"),
    ],
)
def test_a_refusal_to_read_is_not_tried_again(scratch, server, bucket, status, code, why):
    bucket.put({"data/a": "a"})
    server.meddle = lambda request: request.range and s3.refusal(status, code)
    assert why in refused(scratch, f"{bucket.url}/data")
    assert len(server.reads()) == 1


def test_an_object_that_may_be_read_but_not_listed(scratch, server, bucket):
    bucket.put({"a": "text"})
    server.meddle = lambda request: "list-type" in request.query and s3.refusal(403, "AccessDenied")
    scratch("stage-in", f"{bucket.url}/a")
    assert (scratch.dir / "a").read_text() == "text"


def forget(scratch, *names):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", *names):
        del scratch.env[name]


def test_without_credentials_a_public_bucket_is_read_unsigned(scratch, server, bucket):
    forget(scratch)
    bucket.put({"private/a": "a"})
    assert "no credentials were found" in refused(scratch, f"{bucket.url}/private")
    bucket.put({"public/a": "a"}, ACL="public-read")
    scratch("stage-in", f"{bucket.url}/public")
    assert trees.read(scratch.dir / "public") == {"a": "a"}
    assert {request.authorization for request in server.requests} == {""}


def test_a_public_bucket_that_refuses_our_credentials_is_read_with_no_sign_request(
    scratch, server, bucket, here
):
    bucket.put({"private/a": "a"})
    bucket.put({"public/a": "a", "public/odd\t": "b", "single": "c"}, ACL="public-read")
    server.meddle = lambda request: request.authorization and s3.refusal(403, "AccessDenied")
    assert "try --no-sign-request" in refused(scratch, f"{bucket.url}/public")
    assert "leave out --no-sign-request" in refused(scratch, "--no-sign-request", f"{bucket.url}/private")
    assert slurm_scratch.stage_in(f"{bucket.url}/single", no_sign_request=True).read_text() == "c"
    forget(scratch)
    trees.write(scratch.home / ".aws", {"config": "[default]\ncredential_process = false"})
    scratch("stage-in", "--no-sign-request", f"{bucket.url}/public", "--to", "x")
    scratch("run", "--no-sign-request", "--in", f"{bucket.url}/public", "--", "true")
    assert (
        trees.read(scratch.dir / "x/public") == trees.read(scratch.dir / "public") == {"a": "a", "odd\t": "b"}
    )


def test_request_payer_is_in_every_request_and_signed(scratch, server, bucket, here):
    bucket.put({"data/a": "a", "data/odd\t": "b", "single": "c"})
    server.meddle = lambda request: request.payer != "requester" and s3.refusal(403, "AccessDenied")
    url = f"{bucket.url}/data"
    assert "--request-payer" in refused(scratch, url)
    assert "needs credentials" in refused(scratch, "--request-payer", "--no-sign-request", url, status=2)
    server.requests.clear()
    scratch("stage-in", "--request-payer", url)
    scratch("stage-in", "--to", "x", url, "--request-payer=requester")
    words = ["--request-payer", "requester"]
    assert scratch("run", *words, "--in", url, "echo", *words).stdout.split() == words
    assert slurm_scratch.stage_in(f"{bucket.url}/single", request_payer=True).read_text() == "c"
    assert trees.read(scratch.dir / "x/data") == {"a": "a", "odd\t": "b"}
    assert all("x-amz-request-payer" in request.authorization for request in server.requests)


def test_a_profile_gives_credentials_region_and_endpoint(scratch, server, bucket):
    bucket.put({"data/a": "a"})
    forget(scratch, "AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION")
    scratch.env["AWS_PROFILE"] = "lab"
    assert "(lab) could not be found" in refused(scratch, f"{bucket.url}/data")
    keys = f"aws_access_key_id = LABKEY\naws_secret_access_key = {s3.SECRET}\naws_session_token = labtoken"
    config = f"[profile lab]\nregion = eu-north-1\nendpoint_url = {server.url}"
    trees.write(scratch.home / ".aws", {"config": config, "credentials": f"[lab]\n{keys}"})
    scratch("stage-in", f"{bucket.url}/data")
    assert len(server.reads()) == 1
    for request in server.requests:
        assert "=LABKEY/" in request.authorization and "/eu-north-1/s3/" in request.authorization
        assert request.token == "labtoken"


def test_aws_region_comes_before_aws_default_region(scratch, server, bucket):
    bucket.put({"data/a": "a"})
    scratch.env["AWS_REGION"] = "eu-west-3"
    scratch("stage-in", f"{bucket.url}/data")
    assert {request.authorization.split("/")[2] for request in server.requests} == {"eu-west-3"}


def test_a_bucket_in_another_region_is_followed(scratch, server, bucket):
    bucket.put({"data/a": "a"})
    moved = s3.refusal(301, "PermanentRedirect", [("x-amz-bucket-region", "ap-south-1")])
    server.meddle = lambda request: "/ap-south-1/" not in request.authorization and moved
    scratch("stage-in", f"{bucket.url}/data")
    assert trees.read(scratch.dir / "data") == {"a": "a"}


def test_a_credential_process_is_used_and_its_output_never_shown(scratch, server, bucket):
    bucket.put({"data/a": "a"})
    forget(scratch)
    tomorrow = (datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(1)).isoformat()
    keys = {"Version": 1, "AccessKeyId": s3.KEY_ID, "SecretAccessKey": s3.SECRET, "Expiration": tomorrow}
    config = "[default]\ncredential_process = sh .aws/keys"
    trees.write(scratch.home / ".aws", {"config": config, "keys": f"echo {s3.SECRET} >&2; exit 1"})
    assert "cannot use the AWS settings" in refused(scratch, f"{bucket.url}/data")
    (scratch.home / ".aws/keys").write_text(f"echo '{json.dumps(keys)}'")
    scratch("stage-in", f"{bucket.url}/data")
    assert s3.KEY_ID in server.reads()[0].authorization


def test_a_profile_may_assume_a_role(scratch, server, bucket):
    bucket.put({"data/a": "a"})
    forget(scratch)
    keys = f"[base]\naws_access_key_id = {s3.KEY_ID}\naws_secret_access_key = {s3.SECRET}"
    config = "[default]\nrole_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = base"
    trees.write(scratch.home / ".aws", {"config": config, "credentials": keys})
    tokens = create_backend_app("sts")
    server.meddle = lambda request: request.method == "POST" and tokens
    scratch("stage-in", f"{bucket.url}/data")
    assert server.reads()[0].token and s3.KEY_ID not in server.reads()[0].authorization


@pytest.mark.needs("openssl")
def test_https_needs_an_authority_that_is_trusted(scratch, tmp_path):
    def openssl(name, *options):
        new = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(["openssl", *new, *files, *options], cwd=tmp_path, check=True, capture_output=True)

    openssl("site")
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:false"]
    openssl("server", "-CA", "site.pem", "-CAkey", "site.key", *extensions)
    with s3.Server(tls=[str(tmp_path / name) for name in ("server.pem", "server.key", "site.pem")]) as server:
        bucket = Bucket(server)
        bucket.put({"data/a": "a"})
        scratch.env |= s3.environment(server.url) | {"AWS_MAX_ATTEMPTS": "1"}
        assert "its certificate is not trusted" in refused(scratch, f"{bucket.url}/data")
        scratch.env["AWS_CA_BUNDLE"] = str(tmp_path / "site.pem")
        scratch("stage-in", f"{bucket.url}/data")
    assert trees.read(scratch.dir / "data") == {"a": "a"}


@pytest.mark.needs("openssl")
def test_a_certificate_that_is_its_own_authority(scratch, tmp_path):
    new = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=s3 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*new.split(), "-keyout", "key", "-out", "pem"], cwd=tmp_path, check=True, capture_output=True
    )
    with s3.Server(tls=[str(tmp_path / name) for name in ("pem", "key", "pem")]) as server:
        bucket = Bucket(server)
        bucket.put({"data/a": "a"})
        scratch.env |= s3.environment(server.url) | {"AWS_MAX_ATTEMPTS": "1", "AWS_CA_BUNDLE": "absent"}
        assert "no file of certificate authorities" in refused(scratch, f"{bucket.url}/data")
        scratch.env["AWS_CA_BUNDLE"] = str(tmp_path / "pem")
        scratch("stage-in", f"{bucket.url}/data")
    assert trees.read(scratch.dir / "data") == {"a": "a"}


def test_a_server_that_ignores_ranges_on_a_node_with_no_authorities(scratch, server, bucket):
    def whole(environ, respond):
        del environ["HTTP_RANGE"]
        return server.moto(environ, respond)

    bucket.put({"data/a": "text", "large/a": LARGE})
    server.meddle = lambda request: request.range and whole
    scratch.env |= {"SSL_CERT_FILE": "/dev/null", "SSL_CERT_DIR": str(scratch.home)}
    assert "when it was asked for a range" in refused(scratch, f"{bucket.url}/large")
    scratch("stage-in", f"{bucket.url}/data")
    assert trees.read(scratch.dir / "data") == {"a": "text"}


def test_another_projects_bucket_in_ceph(scratch, server, bucket):
    def without_project(environ, respond):
        for name in "PATH_INFO", "RAW_URI", "REQUEST_URI":
            environ[name] = environ[name].replace("lab:", "").replace("lab%3A", "")
        return server.moto(environ, respond)

    bucket.put({"data/a": "a"})
    server.meddle = lambda request: without_project
    scratch("stage-in", f"s3://lab:{bucket.name}/data")
    assert trees.read(scratch.dir / "data") == {"a": "a"}
    assert server.reads()[0].path == f"/lab:{bucket.name}/data/a"


@pytest.mark.parametrize("token", ["expired", "missing", "login"])
def test_a_session_that_cannot_be_used_is_named_with_its_remedy(scratch, server, token):
    forget(scratch)
    config = "[default]\nsso_session = lab\nsso_account_id = 123456789012\nsso_role_name = reader\n"
    config += f"[sso-session lab]\nsso_region = us-east-1\nsso_start_url = {server.url}"
    files = {"config": "[default]\nlogin_session = someone" if token == "login" else config}
    if token == "expired":
        cached = json.dumps({"accessToken": s3.SECRET, "expiresAt": "2020-01-01T00:00:00Z"})
        files[f"sso/cache/{hashlib.sha1(b'lab').hexdigest()}.json"] = cached
    trees.write(scratch.home / ".aws", files)
    remedy = "aws configure export-credentials" if token == "login" else "aws sso login"
    assert remedy in refused(scratch, "s3://bucket/data")


def test_a_missing_extra_is_named(scratch, server):
    trees.write(scratch.home, {"sitecustomize.py": "import sys; sys.modules['botocore'] = None"})
    scratch.env["PYTHONPATH"] = str(scratch.home)
    assert "slurm-scratch-s3 package" in refused(scratch, "s3://bucket/data")


def test_a_plain_stage_in_loads_no_archive_or_s3_code(scratch):
    trees.write(scratch.home, {"data/a": "a"})
    scratch.env["PYTHONPROFILEIMPORTTIME"] = "1"
    loaded = {line.rpartition("|")[2].strip() for line in scratch("stage-in", "data").stderr.splitlines()}
    assert "slurm_scratch.staging.sources.disk" in loaded
    assert not {"botocore", "zstandard", "slurm_scratch.staging.sources.archives.tar"} & loaded

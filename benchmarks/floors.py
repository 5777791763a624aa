"""The least Python programs that do our work: `floors.py copy|pack|rename|fetch SOURCE TARGET`.

They check nothing and keep no record, so we can be no quicker on one core."""

import os
import sys


def files_in(top):
    for directory, _, names in os.walk(top):
        yield os.path.relpath(directory, top), names


def read(path):
    file = os.open(path, os.O_RDONLY)
    found = os.fstat(file)
    data = os.read(file, found.st_size)
    os.close(file)
    return found, data


def copy(source, target):
    for directory, names in files_in(source):
        os.makedirs(f"{target}/{directory}", exist_ok=True)
        for name in names:
            found, data = read(f"{source}/{directory}/{name}")
            file = os.open(f"{target}/{directory}/{name}", os.O_WRONLY | os.O_CREAT, found.st_mode)
            os.write(file, data)
            os.utime(file, ns=(found.st_atime_ns, found.st_mtime_ns))
            os.close(file)


def pack(source, target):
    import tarfile

    import zstandard

    with zstandard.open(target, "wb", zstandard.ZstdCompressor(threads=2)) as archive:
        for directory, names in files_in(source):
            for name in names:
                found, data = read(f"{source}/{directory}/{name}")
                member = tarfile.TarInfo(f"{directory}/{name}")
                member.size, member.mtime = found.st_size, int(found.st_mtime)
                archive.write(
                    member.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % tarfile.BLOCKSIZE)
                )


def rename(source, target):
    from concurrent.futures import ThreadPoolExecutor

    paths = [f"{directory}/{name}" for directory, names in files_in(source) for name in names]
    with ThreadPoolExecutor(32) as threads:
        list(threads.map(lambda path: os.rename(f"{source}/{path}", f"{target}/{path}"), paths))


def fetch(source, target):
    """SOURCE is BUCKET/PREFIX."""
    import re
    from concurrent.futures import ThreadPoolExecutor

    import urllib3
    from botocore import auth, awsrequest, credentials

    keys = credentials.Credentials(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    signer, connections = auth.S3SigV4Auth(keys, "s3", "us-east-1"), urllib3.PoolManager(maxsize=8)
    bucket, _, prefix = source.partition("/")

    def get(path, query=None):
        request = awsrequest.AWSRequest("GET", f"{os.environ['AWS_ENDPOINT_URL']}/{path}", params=query)
        signer.add_auth(request)
        url = request.prepare().url
        return connections.request("GET", url, headers=request.headers, preload_content=False)

    def listed():
        query = {"list-type": "2", "prefix": prefix}
        while page := re.findall("<Key>(.*?)</Key>", get(bucket, query).read().decode()):
            yield from page
            query["start-after"] = page[-1]

    def save(key):
        os.makedirs(os.path.dirname(f"{target}/{key}"), exist_ok=True)
        with open(f"{target}/{key}", "wb") as file:
            file.writelines(get(f"{bucket}/{key}").stream(1 << 20))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(save, listed()))


if __name__ == "__main__":
    {"copy": copy, "pack": pack, "rename": rename, "fetch": fetch}[sys.argv[1]](*sys.argv[2:])

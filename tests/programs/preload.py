"""Starts Python programs without the seconds that their imports take, by forking a server that has made them.

    preload.py --serve MODULE...     once on each node, as the job's user
    preload.py SCRIPT ARGUMENT...    in the job, in place of `python`

The program has the client's directory, environment and standard streams. It gets the client's SIGTERM, and is
killed when the client is, so it ends as a process of the job would.
"""

import contextlib
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys

ADDRESS = f"\0preload-{os.getuid()}"


def serve(modules):
    for module in modules:
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(ADDRESS)
        listener.listen()
        if pid := os.fork():
            print(pid, flush=True)
            os._exit(0)
        for stream in 0, 1, 2:
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        while True:
            with listener.accept()[0] as client:
                if not os.fork():
                    supervise(client)


def supervise(client):
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        request, streams, _, _ = socket.recv_fds(client, 1 << 17, 3)
        if not (pid := os.fork()):
            client.close()
            execute(streams, **json.loads(request))
        os.setpgid(pid, pid)
        ended = os.pidfd_open(pid)
        with contextlib.suppress(OSError):
            while ended not in select.select([client, ended], [], [])[0] and client.recv(1):
                os.killpg(pid, signal.SIGTERM)
        os.killpg(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        client.send(bytes([status if status >= 0 else 128 - status]))
    finally:
        os._exit(0)


def execute(streams, argv, env, cwd):
    status = 1
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.chdir(cwd)
        os.environ.update(env)
        sys.argv[:] = argv
        runpy.run_path(argv[0], run_name="__main__")
        status = 0
    except SystemExit as exit:
        status = int(bool(exit.code))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stdout.flush()
        os._exit(status)


def request(argv):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(ADDRESS)
        message = {"argv": argv, "env": dict(os.environ), "cwd": os.getcwd()}
        socket.send_fds(server, [json.dumps(message).encode()], [0, 1, 2])
        signal.signal(signal.SIGTERM, lambda *_: server.send(b"T"))
        return (server.recv(1) or b"\x01")[0]


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2:]) if sys.argv[1] == "--serve" else request(sys.argv[1:]))

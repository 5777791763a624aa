"""An S3 server of our own: moto, with a log of requests and faults on demand.

`python s3.py HOST PORT LOG` serves moto until it is killed, and logs each range of data that it sends.
All its objects are written in one second.
"""

import datetime
import logging
import sys
import threading
from dataclasses import dataclass

import botocore.config
import botocore.session
import moto.s3.models
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

KEY_ID, SECRET = "AKIADUMMYDUMMYDUMMY1", "dummy-secret-of-the-test-rig"


def environment(url):
    """Variables under which a client can reach nothing but `url`: AWS's own endpoints are all HTTPS."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HTTPS_PROXY": url,
        "NO_PROXY": "127.0.0.1",
    }


def client(url, verify=None):
    config = botocore.config.Config(
        proxies={}, defaults_mode="legacy", request_checksum_calculation="when_required"
    )
    return botocore.session.get_session().create_client(
        "s3", "us-east-1", None, True, verify, url, KEY_ID, SECRET, config=config
    )


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: str
    range: str
    authorization: str
    token: str
    payer: str

    @property
    def size(self):
        first, _, last = self.range.removeprefix("bytes=").partition("-")
        return int(last) - int(first) + 1


class Server:
    """Use as a context manager. `meddle` sees each request, and may return a WSGI app to answer it.
    `tls` is the files of a certificate, its key and its authority."""

    def __init__(self, host="127.0.0.1", port=0, tls=None):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self.moto = DomainDispatcherApplication(lambda _: create_backend_app("s3"))
        self.requests, self.meddle = [], lambda request: None
        self._server = make_server(
            host, port, self._answer, threaded=True, ssl_context=tls and tuple(tls[:2])
        )
        self.url = f"{'https' if tls else 'http'}://{host}:{self._server.port}"
        self.client = client(self.url, tls and tls[2])

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def _answer(self, environ, respond):
        names = "REQUEST_METHOD PATH_INFO QUERY_STRING HTTP_RANGE HTTP_AUTHORIZATION"
        names += " HTTP_X_AMZ_SECURITY_TOKEN HTTP_X_AMZ_REQUEST_PAYER"
        request = Request(*(environ.get(name, "") for name in names.split()))
        self.requests.append(request)
        return (self.meddle(request) or self.moto)(environ, respond)

    def reads(self):
        return [request for request in self.requests if request.range]


def refusal(status, code, headers=()):
    """An answer that quotes credentials, as S3's own may."""

    def answer(_, respond):
        respond(f"{status} Refused", [("Content-Type", "application/xml"), *headers])
        return [f"<Error><Code>{code}</Code><Message>{KEY_ID} {SECRET}</Message></Error>".encode()]

    return answer


if __name__ == "__main__":
    moto.s3.models.utcnow = lambda: datetime.datetime(2024, 5, 6)
    with open(sys.argv[3], "a", buffering=1) as log, Server(sys.argv[1], int(sys.argv[2])) as server:
        server.meddle = lambda request: request.range and print(request.path, request.size, file=log)
        threading.Event().wait()

"""An S3 server on the loopback interface that records its requests, and fails those that a test selects."""

import socket
import threading
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import parse_qs

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

SECRET = "dummy-secret-7d41c9"
BUCKET = "bucket"
DISCONNECT = "disconnect"  # the fault that closes the connection without a response

_HTTP_STATUS_BY_ERROR_CODE = {"AccessDenied": "403 Forbidden", "InternalError": "500 Internal Server Error"}


def strip_scheme(url):
    """Return an S3 URL as "bucket/key", which is the form that s3fs lists and that the server records."""
    return url.removeprefix("s3://")


class S3Request(NamedTuple):
    method: str  # an HTTP method, or LIST
    path: str  # the bucket, and the key or the listed prefix

    @classmethod
    def from_environ(cls, environ):
        query = parse_qs(environ["QUERY_STRING"])
        path = environ["PATH_INFO"].strip("/")
        if "list-type" in query:
            prefix = query.get("prefix", [""])[0]
            return cls("LIST", f"{path}/{prefix}")
        return cls(environ["REQUEST_METHOD"], path)


class _SilentRequestHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


class S3Server:
    """A WSGI application that forwards requests to moto's S3 back end."""

    def __init__(self):
        self.requests = []
        self._backend = create_backend_app("s3")
        self.clear_fault()

    def inject_fault(self, fault, predicate=lambda request: True):
        """Fail every request that satisfies `predicate`. `fault` is an S3 error code or DISCONNECT."""
        self._fault = fault
        self._is_failing = predicate

    def clear_fault(self):
        self.inject_fault(None, lambda request: False)

    def __call__(self, environ, start_response):
        request = S3Request.from_environ(environ)
        self.requests.append(request)
        fault = self._fault
        if fault is None or not self._is_failing(request):
            return self._backend(environ, start_response)
        if fault == DISCONNECT:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        start_response(_HTTP_STATUS_BY_ERROR_CODE[fault], [("Content-Type", "application/xml")])
        if request.method == "HEAD":
            return []
        return [f"<Error><Code>{fault}</Code><Message>{fault}</Message></Error>".encode()]

    @contextmanager
    def serve_requests(self):
        """Listen on a free port, and set `endpoint` to its URL."""
        http_server = make_server("127.0.0.1", 0, self, threaded=True, request_handler=_SilentRequestHandler)
        self.endpoint = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        try:
            yield self
        finally:
            http_server.shutdown()
            http_server.server_close()

"""An S3 server on loopback: moto, behind a layer that logs requests and can make them fail."""

import contextlib
import io
import itertools
import os
import threading
from typing import NamedTuple

import pytest


class Request(NamedTuple):
    method: str
    key: str
    query: str
    range: str | None


def refusal(status, code):
    return status, [("Content-Type", "application/xml")], f"<Error><Code>{code}</Code></Error>".encode()


class Server:
    """`fault(request, serve)` answers each request. `serve()` gives moto's status, headers and body."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *_):
                pass

        self._moto, self._names = create_backend_app("s3"), itertools.count()
        self._lock = threading.Lock()  # moto's objects are not safe to share between threads.
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True, request_handler=Quiet)
        self.files = self.bucket = self.url = self.fault = self.log = None

    def reset(self):
        """A new bucket, an empty log and no fault."""
        self.log, self.fault = [], None
        self.bucket = f"bucket-{next(self._names)}"
        self.url = f"s3://{self.bucket}"
        self.files.mkdir(self.bucket)

    def objects(self):
        return [name.partition("/")[2] for name in self.files.find(self.bucket)]

    def uploads(self):
        return [each["Key"] for each in self.files.list_multipart_uploads(self.bucket)]

    def _answer(self, environ, start_response):
        from werkzeug.test import run_wsgi_app
        from werkzeug.wsgi import get_input_stream

        environ["wsgi.input"] = io.BytesIO(get_input_stream(environ).read())
        key = environ["PATH_INFO"][1:].partition("/")[2]
        request = Request(environ["REQUEST_METHOD"], key, environ["QUERY_STRING"], environ.get("HTTP_RANGE"))
        self.log.append(request)

        def serve():
            with self._lock:
                body, status, headers = run_wsgi_app(self._moto, environ, buffered=True)
                return status, list(headers), b"".join(body)

        status, headers, body = (self.fault and self.fault(request, serve)) or serve()
        start_response(status, headers)
        return [body]


@contextlib.contextmanager
def serving():
    """Meanwhile this process and its children know only this server, and only false credentials."""
    import fsspec.config
    from s3fs import S3FileSystem

    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        settings = {
            "AWS_ACCESS_KEY_ID": "false-key",
            "AWS_SECRET_ACCESS_KEY": "false-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "2",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "FSSPEC_CONFIG_DIR": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        server = Server()
        endpoint = f"http://127.0.0.1:{server.http.port}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setenv("FSSPEC_S3_ENDPOINT_URL", endpoint)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        server.files = S3FileSystem(use_listings_cache=False)
        threading.Thread(target=server.http.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            S3FileSystem.clear_instance_cache()
            server.http.shutdown()
            server.http.server_close()

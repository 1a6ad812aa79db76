"""A Google Cloud Storage emulator on loopback, which can be made to fail."""

import contextlib
import functools
import http.server
import inspect
import io
import itertools
import json
import logging
import os
import re
import tempfile
import threading
import time
import urllib.parse

_CLOSED = "127.0.0.1:1"
_EMPTY = tempfile.TemporaryDirectory(prefix="no-credentials-")


def point_clients_at(url=f"http://{_CLOSED}"):
    """Keeps every client on loopback and from looking for credentials, in child processes too.

    fsspec reads its settings when it is imported, so call this before.
    """
    os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    os.environ.update(
        STORAGE_EMULATOR_HOST=url,
        TENSORSTORE_GCS_HTTP_URL=url,
        GCSFS_DEFAULT_TOKEN="anon",
        FSSPEC_GS_TOKEN="anon",
        FSSPEC_GCS_TOKEN="anon",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        NO_GCE_CHECK="true",
        GCE_METADATA_ROOT=_CLOSED,
        GCE_METADATA_HOST=_CLOSED,
        GCE_METADATA_IP=_CLOSED,
        CLOUDSDK_CONFIG=_EMPTY.name,
    )


def _keeping_last_byte(decode):
    """gcsfs ends an upload with a bare line feed. The emulator would drop a CR before that."""

    @functools.wraps(decode)
    def mended(raw, *others):
        opening = re.match(rb"(--[^\r\n]+)\n", raw or b"")
        if opening and raw.endswith(b"\n" + (end := opening[1] + b"--")):
            raw = raw.removesuffix(b"\n" + end) + b"\r\n" + end
        return decode(raw, *others)

    return mended


class Emulator:
    """Serves from a thread of this process. `requests` lists each as "METHOD /path?query"."""

    def __init__(self):
        from gcp_storage_emulator import server, storage

        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # It logs each 404.
        server._decode_raw_data = _keeping_last_byte(inspect.unwrap(server._decode_raw_data))
        self.requests, self.bytes_received = [], 0
        self._storage = storage.Storage(use_memory_fs=True)
        # It would copy its index of every file after each upload, and never read the copy.
        self._storage._write_config_to_file = lambda: None
        self._numbers = itertools.count()
        self._fault, self._acts_first = None, False
        one_at_a_time, emulator = threading.Lock(), self

        class Handler(server.RequestHandler):
            def answer(self):
                request = f"{self.command} {urllib.parse.unquote(self.path)}"
                emulator.requests.append(request)
                emulator.bytes_received += int(self.headers.get("Content-Length", 0))
                if (fault := emulator._fault) and (status := fault(request)):
                    if emulator._acts_first:
                        answers, self.wfile = self.wfile, io.BytesIO()
                        with one_at_a_time:
                            server.Router(self).handle(self.command)
                        self.wfile = answers
                    else:
                        server._read_raw_data(self)
                    self.send_error(status, explain="The emulator was told to fail")
                    return
                with one_at_a_time:
                    if "ifGenerationMatch=0" in request and emulator._holds_upload(self):
                        self.send_error(412)
                    else:
                        server.Router(self).handle(self.command)

            def end_headers(self):
                # The service sends this with a file, and TensorStore fails at times without it.
                url = urllib.parse.urlparse(self.path)
                if (file := re.search("/b/([^/]+)/o/(.+)", url.path)) and "alt=media" in url.query:
                    files = emulator._storage.objects.get(file[1], {})
                    if stored := files.get(urllib.parse.unquote(file[2])):
                        self.send_header("x-goog-generation", stored["generation"])
                super().end_headers()

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer
            error_message_format = "%(explain)s"

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, request, address):
                """Clients are killed in the middle of requests."""

        self._server = Server(("127.0.0.1", 0), functools.partial(Handler, self._storage))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        point_clients_at(self.url)

    def _holds_upload(self, handler):
        """Whether the file to be created exists. The emulator itself ignores preconditions."""
        url = urllib.parse.urlparse(handler.path)
        if not (target := re.fullmatch("/upload/storage/v1/b/(.*)/o", url.path)):
            return False
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        handler.rfile = io.BytesIO(body)
        names = urllib.parse.parse_qs(url.query).get("name")
        name = names[0] if names else json.loads(re.search(rb'"name": *(".*?")', body)[1])
        return name in self._storage.objects.get(target[1], {})

    def new_bucket(self):
        """Makes an empty bucket, and returns `gs://NAME`."""
        from gcp_storage_emulator.handlers.buckets import create_bucket

        create_bucket(name := f"bucket-{next(self._numbers)}", self._storage)
        return f"gs://{name}"

    def fail(self, status=507, *, matching="", times=None, seconds=None, after_doing_it=False):
        """Answers the requests that match a regex with `status`: so often, so long, or for good.

        The clients pass 507 and 403 straight up. They retry 503 themselves: gcsfs for half a
        minute, and TensorStore for much longer.
        """
        count, began = itertools.count(), time.monotonic()

        def fault(request):
            if not re.search(matching, request):
                return None
            is_over = seconds is not None and time.monotonic() - began > seconds
            return None if is_over or (times is not None and next(count) >= times) else status

        self._fault, self._acts_first = fault, after_doing_it

    def recover(self):
        self._fault = None

    @contextlib.contextmanager
    def down(self, status=507, *, matching=""):
        """Fails for the length of a `with` block."""
        self.fail(status, matching=matching)
        try:
            yield
        finally:
            self.recover()

    def close(self):
        point_clients_at()
        self._server.shutdown()
        self._server.server_close()

"""A JSON server on loopback whose answers a test or a benchmark decides."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

# A request's JSON, or `None`.
Body = Any


class CutConnectionError(Exception):
    """Raised by `answer` to close the connection in the middle of a reply."""


class JsonServer:
    def __init__(self, port: int = 0) -> None:
        self.requests: list[tuple[str, Any]] = []
        self.bearers: list[str | None] = []
        self.port, self.logging = port, threading.Lock()

    def answer(self, path: str, body: Body) -> tuple[Any, ...]:
        """A status and a value, and perhaps headers."""
        raise NotImplementedError

    @property
    def keys(self) -> set[str | None]:
        return set(self.bearers)

    def __enter__(self) -> Self:
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                length = int(self.headers.get("content-length", 0))
                sent = self.rfile.read(length)
                if "ndjson" in self.headers.get("content-type", ""):
                    sent = b"[%s]" % b",".join(sent.splitlines())
                body = json.loads(sent) if length else None
                with server.logging:
                    server.requests.append((self.path, body))
                    server.bearers.append(self.headers.get("authorization"))
                try:
                    status, value, *headers = server.answer(self.path, body)
                    data = (value if isinstance(value, str) else json.dumps(value)).encode()
                    promised = len(data)
                except CutConnectionError:
                    status, headers, data, promised = 200, [], b'{"choices": [', 999
                self.send_response(status)
                for name, text in [("content-length", promised), *headers]:
                    self.send_header(name, str(text))
                self.end_headers()
                with contextlib.suppress(ConnectionError):  # the client may have given up
                    self.wfile.write(data)

            def do_POST(self) -> None:
                self.do_GET()

            def log_message(self, *_: object, **__: object) -> None:
                pass

        ThreadingHTTPServer.request_queue_size = 128
        self.http = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self.port = self.http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.http.shutdown()
        self.http.server_close()

    def bodies(self, path_end: str) -> list[Any]:
        return [body for path, body in self.requests if path.endswith(path_end)]

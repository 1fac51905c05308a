"""A JSON server on loopback for tests and benchmarks. A subclass decides the answers."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

# A request's parsed JSON, or `None` if the request has no body.
Body = Any


class CutConnectionError(Exception):
    """Raised by `answer` to close the connection in the middle of a reply."""


class JsonServer:
    """Serves inside a `with` block, with a thread for each request, and records every request."""

    def __init__(self, port: int = 0) -> None:
        self.port = port
        # The path and body of each request, and each request's Authorization header.
        self.requests: list[tuple[str, Any]] = []
        self.bearers: list[str | None] = []
        # Keeps the two lists in step.
        self.logging = threading.Lock()

    def answer(self, path: str, body: Body) -> tuple[Any, ...]:
        """Returns the HTTP status, the reply, and any number of (name, value) headers.

        A reply that is a string is sent as it is, and any other reply as JSON.
        """
        raise NotImplementedError

    @property
    def keys(self) -> set[str | None]:
        """The distinct Authorization headers that the server has received."""
        return set(self.bearers)

    def bodies(self, path_end: str) -> list[Any]:
        """The bodies of the requests whose paths end with `path_end`."""
        return [body for path, body in self.requests if path.endswith(path_end)]

    def __enter__(self) -> Self:
        ThreadingHTTPServer.request_queue_size = 128
        self.http = ThreadingHTTPServer(("127.0.0.1", self.port), _handler_for(self))
        self.port = self.http.server_port
        self.url = f"http://127.0.0.1:{self.port}"

        poll_seconds = 0.01
        threading.Thread(target=self.http.serve_forever, args=[poll_seconds], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.http.shutdown()
        self.http.server_close()


def _handler_for(server: JsonServer) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = self.read_body()
            with server.logging:
                server.requests.append((self.path, body))
                server.bearers.append(self.headers.get("authorization"))

            try:
                status, reply, *headers = server.answer(self.path, body)
            except CutConnectionError:
                # Promise more bytes than are sent.
                self.send_reply(200, [("content-length", 999)], b'{"choices": [')
                return
            data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            self.send_reply(status, [("content-length", len(data)), *headers], data)

        def do_POST(self) -> None:
            self.do_GET()

        def read_body(self) -> Body:
            """A body of JSON Lines becomes a list."""
            length = int(self.headers.get("content-length", 0))
            data = self.rfile.read(length)
            if "ndjson" in self.headers.get("content-type", ""):
                data = b"[%s]" % b",".join(data.splitlines())
            return json.loads(data) if length else None

        def send_reply(self, status: int, headers: list[tuple[str, object]], data: bytes) -> None:
            self.send_response(status)
            for name, value in headers:
                self.send_header(name, str(value))
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # the client may have given up
                self.wfile.write(data)

        def log_message(self, *_: object, **__: object) -> None:
            pass

    return Handler

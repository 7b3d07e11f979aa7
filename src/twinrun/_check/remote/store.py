"""Where Paddle's ranks find each other: its store's protocol, served on the loopback address."""

import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ADD, _GET, _CHECK, _SET, _WAIT = range(5)
_STOP_WAITING, _READY, _NOT_READY = 1, 2, 3
_LONGEST = 1 << 20


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Client)
        self.values: dict[bytes, bytes] = {}
        self.changed = threading.Condition()
        self.closed = False


class _Client(socketserver.StreamRequestHandler):
    server: _Server

    def _number(self, form: str) -> int:
        return int(struct.unpack(form, self.rfile.read(struct.calcsize(form)))[0])

    def _text(self) -> bytes:
        return self.rfile.read(min(self._number("=Q"), _LONGEST))

    def handle(self) -> None:
        with suppress(struct.error, OSError, KeyError):
            while True:
                self.wfile.write(self._answer(self._number("=i"), self._text()))

    def _answer(self, command: int, key: bytes) -> bytes:
        server, values = self.server, self.server.values
        given = self._number("=q") if command == _ADD else self._text() if command == _SET else b""
        with server.changed:
            if command == _WAIT:
                server.changed.wait_for(lambda: key in values or server.closed)
                return struct.pack("=i", _STOP_WAITING)
            if command == _GET:
                return struct.pack("=Q", len(values[key])) + values[key]
            if command == _CHECK:
                return struct.pack("=i", _READY if key in values else _NOT_READY)
            server.changed.notify_all()
            if isinstance(given, bytes):
                values[key] = given
                return b""
            values[key] = b"%d" % (total := int(values.get(key, 0)) + given)
            return struct.pack("=q", total)


@contextmanager
def served() -> Iterator[int]:
    """Serve a store, and give its port."""
    with _Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            with server.changed:
                server.closed = True
                server.changed.notify_all()

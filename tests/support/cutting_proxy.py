"""A TCP proxy on loopback that notes requests, and cuts connections on demand."""

import contextlib
import re
import socket
import threading
from urllib.parse import unquote

_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (\S+) HTTP/1\.1\r\n")


class CuttingProxy:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.requests = []
        """The method and the path of each."""
        self.received_bytes = 0
        self.cuts = {"up": 0, "down": 0}
        """How many more connections to cut in the middle of a large transfer, each way."""
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def count(self, method, pattern):
        return sum(x == method and bool(re.search(pattern, path)) for x, path in self.requests)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [client, server]
                for pump in ((client, server, "up"), (server, client, "down")):
                    pump[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pump, daemon=True).start()

    def _pump(self, source, target, way):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if way == "down":
                    self.received_bytes += len(data)
                elif request := _REQUEST.match(data):
                    self.requests.append((request[1].decode(), unquote(request[2].decode())))
                if self.cuts[way] and len(data) > 8192:
                    self.cuts[way] -= 1
                    target.sendall(data[: len(data) // 2])
                    break
                target.sendall(data)
        _hang_up(source, target)

    def close(self):
        _hang_up(*self._sockets)
        for each in self._sockets:
            each.close()


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)

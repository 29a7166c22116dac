"""Calls vLLM past the gateway, for the routes that the gateway does not pass on."""

import http.client
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path


@contextmanager
def connection_to(path: str, timeout_s: float) -> Iterator[http.client.HTTPConnection]:
    folder = os.open(Path(path).parent, os.O_PATH)  # The whole path may be too long for a socket's address.
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(timeout_s)
        try:
            connection.sock.connect(f"/proc/self/fd/{folder}/{Path(path).name}")
        finally:
            os.close(folder)
        yield connection


def call(path: str, route: str, body: bytes | None, timeout_s: float) -> str:
    """Sends a GET, or a POST if there is a body, to the socket at `path`. Returns the text of a successful reply."""
    with connection_to(path, timeout_s) as connection:
        connection.request("POST" if body else "GET", route, body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        text = reply.read().decode()
    if reply.status != 200:
        raise OSError(f"{route} answered {reply.status}: {text[:2000]}")
    return text

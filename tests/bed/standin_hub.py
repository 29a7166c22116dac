"""A STAND-IN for the model hub, on loopback: the real one cannot be reached from a namespace or made to fail."""

import contextlib
import hashlib
import io
import json
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

COMMIT = "c0ffee" + "0" * 34
PIECE = 2**18


def _opened(content):
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def _entry(name, content):
    with _opened(content) as file:
        digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.seek(0, io.SEEK_END)
    entry = {"type": "file", "path": name, "size": size, "oid": digest[:40]}
    if name.endswith(".safetensors"):
        return entry | {"lfs": {"oid": digest, "size": size, "pointerSize": 130}}
    return entry | {"oid": hashlib.sha1(b"blob %d\0%s" % (size, content)).hexdigest()}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.asked.append((path, self.headers["User-Agent"]))
        if path in hub.pages:
            return self.reply(200, hub.pages[path])
        _, org, model, verb, revision, name = [*path.removeprefix("/api/models").split("/", 5), *[""] * 5][:6]
        if (repository := f"{org}/{model}") not in hub.repositories:
            return self.reply(401 if model else 404, b"{}", {"X-Error-Code": "RepoNotFound"})
        commit, files, entries = hub.repositories[repository]
        # As on the real hub, anyone may list a gated model.
        if model == "gated" and verb not in ("revision", "tree"):
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if revision not in (commit, "main"):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            about = {"id": repository, "sha": commit, "gated": model == "gated" and "manual"}
            return self.reply(200, json.dumps(about).encode())
        if verb == "tree":
            return self.reply(200, json.dumps(list(entries.values())).encode())
        with contextlib.suppress(ConnectionError):
            self.serve(name, files[name], entries[name], commit)

    do_HEAD = do_GET

    def serve(self, name, content, entry, commit):
        hub = self.server
        asked = None if hub.ignores_ranges else re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(asked[1]), int(asked[2] or 2**62) + 1) if asked else (0, entry["size"])
        end = min(end, entry["size"])
        headers = {
            "X-Repo-Commit": commit,
            "ETag": f'"{entry.get("lfs", entry)["oid"]}"',
            "Content-Length": end - start,
        }
        self.reply(206 if asked else 200, b"", headers)
        if self.command == "HEAD":
            return
        hub.ranges += [(name, end - start)] * bool(asked)
        with _opened(content) as file:
            file.seek(start)
            while piece := file.read(min(end - file.tell(), PIECE)):
                hub.pace(len(piece))
                if (piece := hub.meddle(name, file.tell() - len(piece), piece)) is None:
                    return
                self.wfile.write(piece)
                hub.sent[name] += len(piece)

    def reply(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repositories, self.pages = f"http://127.0.0.1:{self.server_port}", {}, {}
        self.asked, self.ranges, self.sent = [], [], Counter()
        self.ignores_ranges, self.bytes_per_s = False, None
        # Given a file's name, an offset and the bytes there, returns those to send, or None to hang up.
        self.meddle = lambda name, offset, piece: piece
        self._free_at, self._turn = 0, threading.Lock()

    def publish(self, repository, files, commit=COMMIT):
        """A file is bytes, or for a large shard a path."""
        self.repositories[repository] = commit, files, {name: _entry(name, each) for name, each in files.items()}

    def pace(self, size):
        """One limit for all connections, as on a home line."""
        if self.bytes_per_s:
            with self._turn:
                until = self._free_at = max(self._free_at, time.monotonic() - 0.02) + size / self.bytes_per_s
            time.sleep(max(until - time.monotonic(), 0))


@contextlib.contextmanager
def standin_hub(files):
    """Serves `files` as org/model, and behind a gate as org/gated."""
    with Hub() as hub:
        hub.publish("org/model", files)
        hub.repositories["org/gated"] = hub.repositories["org/model"]
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

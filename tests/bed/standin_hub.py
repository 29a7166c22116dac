"""A STAND-IN for the model hub, on loopback: the real one cannot be reached from a namespace or made to fail."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0ffee" + "0" * 34


def _entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content)}
    entry["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
    if name.endswith(".safetensors"):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        files, parts = self.server.files, self.path.partition("?")[0].removeprefix("/api/models").split("/")
        _, _, model, verb, revision, *name = [*parts, "", "", "", ""][: max(len(parts), 5)]
        if model != "model":
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo" if model == "gated" else "RepoNotFound"})
        if revision not in (COMMIT, "main"):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            return self.reply(200, json.dumps({"id": "org/model", "sha": COMMIT}).encode())
        if verb == "tree":
            return self.reply(200, json.dumps([_entry(*file) for file in files.items()]).encode())
        entry = _entry(name := unquote("/".join(name)), files[name])
        if last := self.headers.get("Range", "").partition("bytes=0-")[2]:
            self.server.ranges.append((name, int(last) + 1))
            return self.reply(206, files[name][: int(last) + 1])
        self.server.downloads += [name] * (self.command == "GET")
        self.reply(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{entry.get("lfs", entry)["oid"]}"'})

    do_HEAD = do_GET

    def reply(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")


@contextlib.contextmanager
def standin_hub(files):
    """Serves `files` as org/model; org/gated is gated."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.downloads, server.url = files, [], f"http://127.0.0.1:{server.server_port}"
        server.ranges = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

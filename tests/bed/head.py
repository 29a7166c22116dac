"""Runs the real `sparkgap` command with a state folder of its own."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import tomlkit

from sparkgap.node import processes

CHECKOUT = Path(__file__).resolve().parents[2]
STANDIN = Path(__file__).with_name("standin_engine.py")
SPARKGAP = str(Path(sys.executable).with_name("sparkgap"))
ONE_ROOT = min(Path("/etc/ssl/certs").glob("*.pem"), default=None)  # The hub's client refuses an empty file.
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, within_s=30):
    deadline = time.monotonic() + within_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {within_s} s"
        time.sleep(0.05)
    return result


def is_running(pid):
    return processes.find(pid) is not None


class Head:
    def __init__(self, folder, prefix=(), env=None, standin=(sys.executable, str(STANDIN)), warm=None):
        """With `warm`, from `warm.py`, the commands that a test waits for start quicker."""
        self.warm = warm
        self.folder, self.prefix, self.standin, self.port = Path(folder), list(prefix), list(standin), free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("SPARKGAP_")}
        self.env |= {"SPARKGAP_HOME": str(self.folder / "home"), "SPARKGAP_PORT": str(self.port), **(env or {})}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed sparkgap has its bytecode.
        if warm and ONE_ROOT:  # Such a test speaks no TLS, and each client would spend 30 ms on reading all the roots.
            self.env["SSL_CERT_FILE"] = str(ONE_ROOT)
        self.url, self.state = f"http://127.0.0.1:{self.port}", self.folder / "home/state"

    def recipe(self, name="recipe-under-test", **keys):
        path = self.folder / f"{name}.toml"
        path.write_text(tomlkit.dumps(keys))
        return str(path)

    def standin_recipe(self, *flags, name="standin", **keys):
        args = [*self.standin, "--port", "{engine_port}", "--rank", "{rank}", *map(str, flags)]
        return self.recipe(name, engine="command", args=args, **keys)

    def spawn(self, *args, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*self.prefix, SPARKGAP, *map(str, args)]
        return subprocess.Popen(command, env=self.env, text=True, start_new_session=True, **streams | options)

    def _outcome(self, *args):
        if self.warm:
            return self.warm([SPARKGAP, *map(str, args)], self.env)
        process = self.spawn(*args)
        out, err = process.communicate()
        return process.returncode, out, err

    def run(self, *args, status=0):
        code, out, err = self._outcome(*args)
        assert code == status, f"sparkgap {args} gave {code}:\n{out}\n{err}"
        assert status == 0 or "Traceback" not in err.replace("| Traceback", ""), err
        return subprocess.CompletedProcess(args, code, out, err)

    def json(self, *args):
        return json.loads(self.run(*args, "--json").stdout)

    def up(self, recipe, **settings):
        return self.json("up", recipe, *(f"--set={name}={value}" for name, value in settings.items()))

    def stored(self):
        """The state file, which is much quicker to poll than `sparkgap status`."""
        path = self.state / "state.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def wait_for(self, within_s=30, **wanted):
        return eventually(lambda: (now := self.stored()).items() >= wanted.items() and now, within_s)

    def http(self, path, body=None, headers=None):
        """Status, headers and text of one request to the gateway."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json", **(headers or {})})
        try:
            reply = NO_PROXY.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.headers, reply.read().decode()

    def get(self, path):
        return json.loads(self.http(path)[2])

    def close(self):
        if (now := self.stored()) and (now["phase"] != "stopped" or now["workers"]):
            self._outcome("down", "--now")
        log = self.state / "supervisor.log"
        assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()

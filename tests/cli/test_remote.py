"""`status`, `chat` and `connect` with --url, on a machine where no engine could run."""

import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiohttp import ThreadedResolver
from typer.testing import CliRunner

from sparkgap.cli import app
from sparkgap.core.errors import SparkgapError
from sparkgap.state.keys import api_key
from tests.bed.head import Head

# A STAND-IN for Windows: Python lacks these there, as it does /proc and /sys. Touching sparkgap's folders fails.
LAPTOP = """
import asyncio, os, signal, sys
sys.modules.update(dict.fromkeys("fcntl resource pwd grp termios pty tty readline".split()))
for name in "SIGKILL SIGHUP SIGUSR1 SIGCONT".split():
    delattr(signal, name)
for name in "getuid sysconf killpg fork".split():
    delattr(os, name)
def refuse(event, args):
    if event == "open" and str(args[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(args[0])
    assert os.environ["SPARKGAP_HOME"] not in str(args[:1]), args
sys.addaudithook(refuse)
from sparkgap import cli
for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    try:
        cli.main()
    except SystemExit as end:
        print("exit", end.code)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, warm):
    head = Head(tmp_path_factory.mktemp("head"), warm=warm)
    recipe = head.standin_recipe(reasoning_efforts=["low", "max"])
    head.up(recipe, api_key="on", prefill_tok_s=0.5, mods_dir="/home/ann/private")
    head.keys = {"owner": head.json("key")["key"], "bob": head.json("key", "add", "bob")["key"]}
    yield head
    head.close()


@pytest.fixture
def laptop(tmp_path, monkeypatch, server):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    for name, key in server.keys.items():
        monkeypatch.setenv(name.upper(), key)
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout


def test_they_need_neither_linux_nor_a_state_folder(server, tmp_path):
    lines = [f"{command} --url {server.url} --key-env KEY" for command in ("status", "chat Hello", "connect codex")]
    env = {"SPARKGAP_HOME": str(tmp_path / "home"), "KEY": server.keys["bob"]}
    ran = subprocess.run([sys.executable, "-c", LAPTOP, *lines, "up --yes"], env=env, capture_output=True, text=True)
    assert "Traceback" not in ran.stderr, ran.stderr
    status, answer, configuration, up = ran.stdout.split("exit 0\n")
    assert "ready" in status and answer.strip() and f'base_url = "{server.url}/v1"' in configuration
    assert (up, "run it on the head" in ran.stderr, list(tmp_path.iterdir())) == ("exit 1\n", True, [])


def test_connect_gives_what_it_gives_on_the_head(server, laptop):
    assert json.loads(laptop(f"connect opencode --url {server.url} --key-env OWNER --json")) == server.json(
        "connect", "opencode"
    )


def test_only_the_owner_sees_the_launchs_settings(server, laptop):
    assert "/home/ann" in laptop(f"status --url {server.url} --key-env OWNER")
    assert "/home/ann" not in laptop(f"status --url {server.url} --key-env BOB --json")
    with pytest.raises(SparkgapError, match="wants a key"):
        laptop(f"status --url {server.url}")
    with pytest.raises(SparkgapError, match="choose from default"):
        laptop(f"status --url {server.url} --key-env BOB --name other")


@pytest.mark.parametrize(
    ("url", "key", "said"),
    [
        ("https://{address}", "key", "does not speak HTTPS.*write http://"),
        ("{address}", "wrong", "refused the key.*`sparkgap key` prints"),
        ("{address}", "\u201ckey\u201d", "curly quote"),
    ],
)
def test_a_slip_in_the_url_or_the_key_is_named(server, laptop, monkeypatch, url, key, said):
    monkeypatch.setenv("KEY", key)
    with pytest.raises(SparkgapError, match=f"(?s){said}"):
        laptop(f"chat Hello --url {url.format(address=server.url.removeprefix('http://'))} --key-env KEY")


def test_a_forgotten_port_or_an_unknown_name_is_named(laptop, monkeypatch):
    def look_up(host, *_, **__):  # A stand-in for the resolver. It leads to a port of ours that nothing listens on.
        if host != "spark-a":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", closed.getsockname())]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", ThreadedResolver)
    slips = {
        "spark-a": "refused\n  Fix: add the port, as in http://spark-a:8888",
        "spark-a:8888": "refused\n.*host=0.0.0.0",
        "sprak-a:8888": "the name sprak-a was not found",
    }
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url, said in slips.items():
            with pytest.raises(SparkgapError, match=said):
                laptop(f"status --url {url}")


def test_another_server_never_gets_the_stored_key(laptop):
    heard = []

    class Other(BaseHTTPRequestHandler):
        """A STAND-IN for a server of OpenAI's API that is not sparkgap."""

        def do_GET(self):
            heard.append(str(self.headers))
            self.send_response(200 if self.path == "/v1/models" else 404)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "theirs\\nrm x", "max_model_len": 4096}]}')

        do_POST = do_GET

    key = api_key()
    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        url = f"--url 127.0.0.1:{other.server_port}"
        access = json.loads(laptop(f"connect {url} --json"))
        for line, cause in [("status", "not a sparkgap gateway"), ("chat Hello", "did not answer")]:
            with pytest.raises(SparkgapError, match=cause):
                laptop(f"{line} {url}")
        other.shutdown()
    assert (access["model"], access["context"], access["key"]) == ("theirs rm x", 4096, "unused")
    assert heard and key not in "".join(heard)

"""`config`. It runs in this process, except where a server must follow its advice."""

import json
import shlex
import socket
from urllib.parse import urlsplit

import pytest
from typer.testing import CliRunner

from sparkgap.cli import app
from sparkgap.config.settings import config_path, saved_config
from sparkgap.core.errors import SparkgapError

V41 = "deepseek-v4.1-flash"
OWN = """engine = "command"
args = ["serve", "{engine_port}", "{label}", "{hub_token}", "{pin_key}"]
[settings]
label = { default = "a", choices = ["a", "b"] }
hub_token = ""
pin_key = 0
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text(OWN)
    config_path().parent.mkdir()

    def run(line=""):
        result = CliRunner().invoke(app, ["config", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


def listed(config, line=""):
    found = json.loads(config(f"{line} --json"))["settings"]
    return {(each["name"], each["recipe"]): (each["value"], each["source"]) for each in found}


def test_what_is_set_is_listed_with_its_source_until_it_is_unset(config, monkeypatch):
    config("set port=9000 drain_s=60 dtype=bfloat16")
    config("--recipe mine.toml set label=b port=9001")
    assert listed(config) == {
        ("port", None): (9000, "saved"),
        ("dtype", "starter"): ("bfloat16", "saved"),
        ("label", "mine"): ("b", "saved"),
        ("port", "mine"): (9001, "saved"),
    }
    assert listed(config, "--recipe starter").keys() == {("port", "starter"), ("dtype", "starter")}
    monkeypatch.setenv("SPARKGAP_PORT", "9002")
    assert listed(config, "--recipe mine.toml")["port", "mine"] == (9002, "SPARKGAP_PORT")
    assert "SPARKGAP_PORT, over the saved 9000" in config() and "unset SPARKGAP_PORT" in config("set port=1")
    monkeypatch.delenv("SPARKGAP_PORT")
    assert "sparkgap config unset port --recipe mine" in config("unset port dtype drain_s")
    config("unset port label --recipe mine")
    assert (listed(config), config_path().read_text()) == ({}, "format = 1\n")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("set host=0.0.0.0 port=70000", "at most 65535"),
        ("set port=1 prot=2", "did you mean `port`"),
        ("set port=1 dtype=int4", "float32, bfloat16"),
        ("set port=1 label=b", "add --recipe FILE"),
        ("set port=1 label=c --recipe mine.toml", "one of: a, b"),
        (f"set dtype=float32 --recipe {V41}", "unknown setting `dtype`"),
        ("set port=1 --recipe startr", "did you mean `starter`"),
        ("set port=1 --recipe ''", "--recipe is empty"),
        ("--recipe '' unset port", "--recipe is empty"),
        ("set port 1", "NAME=VALUE"),
        (f"set dockerfile=/no/Dockerfile --recipe {V41}", "is no file"),
        ("set image=a/b:c dockerfile=/no/Dockerfile", "Both `image` and `dockerfile`"),
        ("unset port prot", "did you mean `port`"),
        ("unset port=9", "only the name"),
        ("apply", "Nothing is running"),
    ],
)
def test_one_wrong_word_and_nothing_is_written(config, line, said):
    config_path().write_text(before := "[settings]\nport = 9\n")
    with pytest.raises(SparkgapError) as refusal:
        config(line)
    assert said in str(refusal.value) and config_path().read_text() == before


def test_a_wrong_line_in_the_file_can_be_mended_without_opening_it(config):
    config_path().write_text('[settings]\nport = "many"\nprot = 1\n[recipes.starter]\ndtype = "int4"\n')
    config("set port=9000")
    for _ in range(2):
        with pytest.raises(SparkgapError) as refusal:
            config()
        config(refusal.value.fix.split("`sparkgap config ")[1].partition("`")[0])
    assert listed(config) == {("port", None): (9000, "saved")}


def test_it_warns_whenever_a_change_can_leave_the_server_open(config):
    lines = ["set host=0.0.0.0", "set api_key=off", "unset host", "set port=9", "set api_key=on --recipe starter"]
    assert ["anyone who can reach" in config(line) for line in lines] == [False, True, True, False, False]


def test_a_secret_is_saved_and_never_shown(config, monkeypatch):
    said = [config(f"set hub_token=swordfish{end} --recipe mine.toml") for end in ("1", "2 --json", "3")]
    assert saved_config().recipes["mine"] == {"hub_token": "swordfish3"}
    monkeypatch.setenv("SPARKGAP_HUB_TOKEN", "swordfish4")
    said += [config(line) for line in ("", "--json", "--recipe mine.toml", "--recipe mine.toml --json")]
    for line in ("set api_key=swordfish", "set swordfish", "set pin_key=swordfish --recipe mine.toml"):
        with pytest.raises(SparkgapError) as refusal:
            config(line)
        said.append(str(refusal.value))
    assert "swordfish" not in "".join([*said, config("unset hub_token --recipe mine.toml")])


def test_its_advice_brings_a_running_server_up_to_date(head):
    recipe = head.standin_recipe("--name", "{label}", settings={"label": "a"})
    first = head.up(recipe, drain_s=1, max_requests=2)

    def follow(*words):
        (pending,) = head.json("config", *words)["pending"]
        now = head.json(*shlex.split(pending["command"])[1:])
        return pending["restart"], now["launch"] != first["launch"], now

    *boots, now = follow("set", "api_key=on")
    assert (boots, now["needs_key"], now["overrides"]["drain_s"]) == ([False, False], True, "1")
    *boots, now = follow("unset", "api_key")
    assert (boots, now["needs_key"]) == ([False, False], False)

    head.run("config", "set", "max_requests=3")
    entry = next(each for each in head.json("config")["settings"] if each["name"] == "max_requests")
    assert (entry["value"], entry["source"], entry["saved"]) == (2, "--set of the running launch", 3)
    assert "sparkgap config apply --unset max_requests" in head.run("config", "apply").stderr
    *boots, now = follow("set", "max_requests=3")
    assert (boots, "max_requests" in now["overrides"]) == ([False, False], False)

    with socket.create_server(("127.0.0.1", 0)) as other:
        head.run("config", "set", f"port={other.getsockname()[1]}")
        dropped = ["--unset=port"] if "port" in now["overrides"] else []
        refusal = head.run("config", "apply", *dropped, status=1).stderr
    assert "add --set port=NUMBER" in refusal and "`sparkgap config set`" in refusal
    applied = head.run("config", "apply", f"--set=port={urlsplit(first['endpoint']).port}", "--set=drain_s=2").stderr
    assert "ok   Apply the settings" in applied and "Start" not in applied

    *boots, now = follow("set", "label=b")
    assert (boots, now["model"], head.json("config")["pending"]) == ([True, True], "b", [])

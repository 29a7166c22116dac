"""Completion, as typed into a real bash, and as zsh and fish ask for it."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sparkgap.cli import app, completion
from sparkgap.config.saving import save


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    (tmp_path / "state/named/coder").mkdir(parents=True)


def test_tab_finishes_a_line_in_bash(tmp_path):
    ours, theirs = pty.openpty()
    env = os.environ | {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(["bash", "--norc", "-i"], env=env, cwd=tmp_path, start_new_session=True, **streams) as bash:
        # Ctrl-A goes to the start of the finished line, which is then printed and not run.
        keys = "sparkgap --install-completion; . ~/.bashrc\nsparkgap up sta\t--set dty\tb\t\x01echo >line \nexit\n"
        os.write(ours, keys.encode())
        bash.wait(120)
    os.close(ours), os.close(theirs)
    assert (tmp_path / "line").read_text() == "sparkgap up starter --set dtype=bfloat16\n"


def offered(line, shell="fish"):
    env = {"_SPARKGAP_COMPLETE": f"complete_{shell}", "_TYPER_COMPLETE_ARGS": f"sparkgap {line}"}
    env["_TYPER_COMPLETE_FISH_ACTION"] = "get-args"
    return CliRunner().invoke(app, [], prog_name="sparkgap", env=env, catch_exceptions=False).output


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("con", ["config", "connect"]),
        ("check deepseek-v4.1-flash-v", ["deepseek-v4.1-flash-vllm"]),
        ("config set --recipe st", ["starter"]),
        ("config set memguard_h", ["memguard_hard_gib=", "memguard_hold_s="]),
        ("config set port=1 api_key=o", ["api_key=off", "api_key=on"]),
        ("config set --recipe deepseek-v4.1-flash dty", []),
        ("up deepseek-v4.1-flash --set dty", []),
        ("up some/model --set admission=", ["admission=false", "admission=true"]),
        ("config unset ", ["hold_s"]),
        ("logs --name c", ["coder"]),
        ("connect c", ["claude-code", "codex", "cline"]),
    ],
)
def test_what_is_offered(line, words):
    save({"hold_s": 1.0})
    assert offered(line).split() == words


def test_zsh_gets_the_same():
    assert '"dtype=bfloat16"' in offered("up --set dtype=b", "zsh")


@pytest.mark.parametrize(
    ("words", "joined", "setting"),
    [
        ("up --set a = 1 --set b =", "up --set a=1 --set ", "b"),
        ("up --set = a = x", "up --set x", "a"),
        ("up --set image = a : b st", "up --set image=a:b st", ""),
        ("up ", "up ", ""),
    ],
)
def test_the_words_that_bash_cuts_are_joined(words, joined, setting, monkeypatch):
    cut = words.split(" ")
    env = {"_SPARKGAP_COMPLETE": "complete_bash", "COMP_WORDS": "\n".join(cut), "COMP_CWORD": str(len(cut) - 1)}
    monkeypatch.setattr(os, "environ", env)
    completion.rejoin_bash_words()
    assert (env["COMP_WORDS"].replace("\n", " "), env.get(completion.VALUE_OF, "")) == (joined, setting)

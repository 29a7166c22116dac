import contextlib
import io
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from sparkgap.cli import terminal


def test_a_download_with_no_terminal_shows_its_rate_and_the_time_left(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with terminal.TerminalUi().step("Fetch", 10 * 10**9) as step:
        now[0] = 20
        step.advance(2 * 10**9)
    assert capsys.readouterr().err.splitlines() == [
        "...  Fetch",
        "     Fetch (20.0 s): 20% of 9.3 GiB, 100 MB/s, 1 min 20 s left",
        "ok   Fetch (20.0 s)",
    ]


def test_a_long_step_goes_on_after_its_reader_has_gone(monkeypatch):
    monkeypatch.setattr(terminal, "PLAIN_EVERY_S", -1)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb", buffering=0) as pipe, contextlib.redirect_stderr(io.TextIOWrapper(pipe)):
        with terminal.TerminalUi().step("Fetch", 10) as step:
            step.advance(2)
        with pytest.raises(BrokenPipeError):
            print("Any other line would end it.", file=sys.stderr, flush=True)


def test_ctrl_c_while_the_command_loads_shows_no_traceback():
    interrupt = "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'typer' and raise_signal(2))"
    listen = "from signal import *; signal(SIGINT, default_int_handler)"  # A shell's `&` leaves it ignored.
    code = f"import sys; {listen}; {interrupt}; from sparkgap.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")

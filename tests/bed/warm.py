"""Runs the `sparkgap` command in a fork of a process that has already imported it.

Imports are three quarters of what a short command costs. Each command still has a process, a session and an
environment of its own, and the supervisor, the node program and the hub's client start as they always do.
"""

import ctypes
import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sparkgap
from sparkgap.__main__ import main
from sparkgap.core.value import Value

# These run only in processes of their own. The hub's library reads the environment as it is imported.
APART = ("sparkgap.checkpoint.hub_api", "sparkgap.node.", "sparkgap.gateway.")
APART += ("sparkgap.supervisor.supervisor", "sparkgap.supervisor.__main__", "sparkgap.supervisor.watchdog")


class Warm:
    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs)

    def run(self, argv, env, beside=None):
        """The exit status, output and errors. `beside` is a process whose namespaces the command enters."""
        readers, writers = zip(*(os.pipe() for _ in range(3)), strict=True)
        job = {"argv": argv, "env": env, "beside": beside, "cwd": "/" if beside else os.getcwd()}
        socket.send_fds(self._socket, [json.dumps(job).encode()], writers)
        for writer in writers:
            os.close(writer)
        # Not `with`: a test's timeout must not wait for these.
        pool = ThreadPoolExecutor()
        status, out, err = pool.map(_read_all, readers)
        pool.shutdown()
        return int(status) if status else None, out, err

    def close(self):
        self._socket.close()
        self._process.wait()


def _read_all(reader):
    with open(reader) as pipe:
        return pipe.read()


def _enter(pid):
    libc = ctypes.CDLL(None)
    for kind in ("net", "uts", "ipc", "mnt"):
        with Path(f"/proc/{pid}/ns/{kind}").open() as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0


def _command(argv, env, beside, cwd):
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        if beside:
            _enter(beside)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        sys.argv = argv
        main()
    except SystemExit as ending:
        return ending.code or 0
    except BaseException:  # noqa: BLE001 - as the interpreter would
        traceback.print_exc()
        return 1
    return 0


def _preload():
    gc.disable()
    for module in pkgutil.walk_packages(sparkgap.__path__, "sparkgap."):
        if not module.name.startswith(APART):
            importlib.import_module(module.name)
    importlib.import_module("filelock")
    for kind in Value.__subclasses__():
        kind.model_rebuild()
    gc.freeze()
    gc.enable()


def _serve():
    _preload()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    jobs = socket.socket(fileno=os.dup(0))
    while (received := socket.recv_fds(jobs, 2**20, 3))[0]:
        job, (status, out, err), *_ = received
        if os.fork() == 0:
            jobs.close()
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (out, 1), (err, 2)):
                os.dup2(source, target)
                os.close(source)
            # The old ones remember what kind of file they were.
            sys.stdout = os.fdopen(1, "w", closefd=False)
            sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
            code = _command(**json.loads(job))
            sys.stdout.flush()
            sys.stderr.flush()
            os.write(status, str(code).encode())
            os._exit(0)
        for pipe in (status, out, err):
            os.close(pipe)


if __name__ == "__main__":
    _serve()

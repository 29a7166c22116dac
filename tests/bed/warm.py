"""Runs the `sparkgap` command in a fork of a process that has already imported it.

Imports are three quarters of what a short command costs. Each command still has a process, a session and an
environment of its own. So have the supervisor, the hub's client and the head's node program, which it forks in turn,
unless its environment has a variable that steers Python. Keepers, ranks and all on a worker start as they always do.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sparkgap
from sparkgap.__main__ import main
from sparkgap.cluster import node
from sparkgap.core import rpc
from sparkgap.core.value import Value
from sparkgap.node.calls import TIME_LIMITS
from sparkgap.recipes.common import common_settings

FORKED = ("sparkgap.supervisor", "sparkgap.checkpoint.hub_client")
STEER_PYTHON = ("PYTHONPATH", "PYTHONPROFILEIMPORTTIME")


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


def _run_as_a_program(start):
    """Does around `start` what the interpreter would, and returns the exit status."""
    # The old streams remember what kind of file they were.
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    status = 0
    try:
        start()
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:  # noqa: BLE001 - as the interpreter would
        traceback.print_exc()
        status = 1
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    return status


class _ForkingPopen(subprocess.Popen):
    def __init__(self, argv, **options):
        if start := _entry_point(list(argv)):
            options["preexec_fn"] = functools.partial(_instead_of_exec, argv[0], start)
        super().__init__(argv, **options)


def _entry_point(argv):
    if argv == [node.HEAD_PYTHON, *node.PYTHON_FLAGS]:
        return functools.partial(exec, node.BOOTSTRAP, {})
    if argv[:3] == [sys.executable, "-P", "-m"] and argv[3] in FORKED:
        return functools.partial(_run_module, argv[3:])


def _run_module(argv):
    sys.argv = argv
    importlib.reload(sys.modules["huggingface_hub.constants"])  # It reads the environment as it is imported.
    warnings.filterwarnings("ignore", ".*found in sys.modules")
    runpy.run_module(argv[0], run_name="__main__")


def _instead_of_exec(python, start):
    """Popen has set up the streams and the session. It goes on once its own pipe is closed here, as `exec` would."""
    gc.freeze()  # or the parent's garbage would close descriptors that are by then in use again
    gc.enable()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
    os.closerange(3, 2**31 - 1)
    sys.executable = python
    os._exit(_run_as_a_program(start))


def _command(argv, env, beside, cwd):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    if beside:
        _enter(beside)
    os.chdir(cwd)
    if all(env.get(name) == os.environ.get(name) for name in STEER_PYTHON):
        subprocess.Popen = _ForkingPopen
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv
    main()


def _preload():
    gc.disable()
    for module in pkgutil.walk_packages(sparkgap.__path__, "sparkgap."):
        importlib.import_module(module.name)
    kinds = [Value]
    for kind in kinds:
        kinds += kind.__subclasses__()
        kind.model_rebuild()
    for function in TIME_LIMITS:
        rpc._result_type(function)
    common_settings()
    node._program()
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
            code = _run_as_a_program(functools.partial(_command, **json.loads(job)))
            os.write(status, str(code).encode())
            os._exit(0)
        for pipe in (status, out, err):
            os.close(pipe)


if __name__ == "__main__":
    _serve()

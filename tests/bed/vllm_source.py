"""The real Python code of vLLM 0.36.0, in processes of its own, on a stand-in for a GPU."""

import atexit
import functools
import os
import pickle
import subprocess
from pathlib import Path

from tests.bed import engines
from tests.bed.head import CHECKOUT


class Refused(Exception):
    """What was raised inside vLLM's process. Its traceback is in the notes."""


@functools.cache
def installed():
    """vLLM's code, installed at first use, and an interpreter that has its dependencies."""
    python = engines.vllm().with_name("python")
    subprocess.run([Path(__file__).with_name("install-vllm-source.sh"), engines.CACHE / "vllm-source"], check=True)
    return engines.CACHE / "vllm-source", python


class VllmProcess:
    """Calls functions, named as `module:function`, in a process that can import vLLM. That import takes 15 seconds."""

    def __init__(self, *more_paths):
        source, python = installed()
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        env["PYTHONPATH"] = os.pathsep.join(map(str, [source, CHECKOUT / "src", CHECKOUT, *more_paths]))
        argv = [python, "-m", "tests.bed.vllm_source_calls"]
        self._process = subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def begin(self, function, *args, **kwargs):
        pickle.dump((function, args, kwargs), self._process.stdin)
        self._process.stdin.flush()

    def result(self):
        value, trace = pickle.load(self._process.stdout)
        if trace:
            refused = Refused(value)
            refused.add_note(trace)
            raise refused
        return value

    def call(self, function, *args, **kwargs):
        self.begin(function, *args, **kwargs)
        return self.result()

    def close(self):
        self._process.kill()
        self._process.communicate()


@functools.cache
def _parser_process():
    atexit.register((process := VllmProcess()).close)
    return process


def parse_serve_arguments(argv):
    """What vLLM makes of the words after `vllm serve`, as JSON values. Raises Refused with the parser's complaint."""
    return _parser_process().call("tests.bed.vllm_source_calls:parse_serve_arguments", list(argv))


def streams_with_a_graph(streams, drafts, mode="balanced", **compilation):
    """The most streams whose decode step vLLM would capture, given these fields of `--compilation-config`."""
    function = "tests.bed.vllm_source_calls:streams_with_a_graph"
    return _parser_process().call(function, streams, drafts, mode, compilation)

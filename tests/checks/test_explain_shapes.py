"""`explain` on logs in other launchers' and tools' shapes. The lines are written for these tests."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.checks.explain import explain
from tests.data import DATA

PREFIXES = [
    "[node-a] ",
    "vllm-head-1  | ",
    "spark-b: ",
    "10.0.0.2: ",
    "1: ",
    "[1,0]<stderr>:",
    "Dec 25 10:00:00 spark-a docker[812]: ",
    "2026-12-25T10:00:00+0100 spark-a start.sh[812]: ",
    "2026-12-25T10:00:00.123456789Z stderr F ",
    "[pod/vllm-0/server] ",
    "[2026-12-25 10:00:00 TP1] ",
    "(RayWorkerWrapper pid=5, ip=10.0.0.2) ",
    "#12 3.456 ",
    "> ",
]
LEVELS = ["ERROR ", "ERROR:    ", "[ERROR] ", "ERROR [core.py:12] ", "2026-12-25 10:00:00,123 - engine - ERROR - "]
TRACEBACK = ["Traceback (most recent call last):", '  File "x.py", line 1, in load', '    raise KeyError("it failed")']
WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above."
STEP_TIMED_OUT = "TimeoutError: RPC call to execute_model timed out."
NOISE = [f"Loading shard {number}" for number in range(20)]


def first(lines):
    return explain((None, line) for line in lines).first_error


def ids(lines):
    return [finding.id for finding in explain((None, line) for line in lines).findings]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_prefix_changes_nothing_of_what_is_found_in_real_logs(prefix):
    for name in ("tp2-rank1-killed.rank0", "tp2-heads-not-divisible", "validation", "v41-dspark-healthy-boot"):
        lines = (DATA / f"logs/vllm-{name}.log").read_text().splitlines()
        dressed = [prefix + line for line in lines]
        assert (first(dressed), ids(dressed)) == ((plain := first(lines)) and prefix + plain, ids(lines))


@given(st.lists(st.sampled_from([*PREFIXES, *LEVELS, "~node b~ "]), max_size=3).map("".join))
def test_a_workers_exception_is_found_behind_any_prefixes(prefix):
    lines = [WRAPPER, *(prefix + line for line in (*TRACEBACK, "KeyError: 'aligner'"))]
    assert first(lines) == lines[-1]


# The line to blame has a star.
@pytest.mark.parametrize(
    "lines",
    [
        # Messages of several lines
        ["ValidationError: 2 validation errors for Config", "cache.dtype", "*  Input should be 'fp8' [type=x]", "size"],
        ["RuntimeError: Error(s) in loading state_dict for Model:", "*\tsize mismatch for head.weight", WRAPPER],
        ["ValidationError: 1 validation error for dict[str, int]", "size", "*  Input should be a number"],
        ["ImportError:", "", "*This model needs the einops library"],
        ["thread 'main' panicked at src/lib.rs:4:9:", "*no entry found for key", "note: run with RUST_BACKTRACE=1"],
        [
            "DistBackendError: NCCL error in: a.cpp:1",
            "ncclInternalError: Check failed.",
            "Last error:",
            "*ncclFind: no GPU",
        ],
        ["  | ExceptionGroup: errors in a TaskGroup (1 sub-exception)", "  +-+--- 1 ---", "*    | OSError: no device"],
        ["RuntimeError: Ninja build failed. Ninja output:", "[1/2] nvcc -c a.cu", "*nvcc fatal   : Unknown option"],
        ["ERROR Could not load the model:", "*ValueError: no such layer", *NOISE],
        # Wrappers
        ["ERROR WorkerProc failed to start.", WRAPPER, *TRACEBACK, "*KeyError: 'a'"],
        ["RuntimeError: Worker failed with error 'x', please check the stack trace above", "*ValueError: x"],
        ["*ValueError: x", "During handling of the above exception, another exception occurred:", WRAPPER],
        [
            "Received sigquit from a child process.",
            "[10:00:00 TP1] Scheduler hit an exception: " + TRACEBACK[0],
            "*OSError: x",
        ],
        ["ERROR EngineCore failed to start.", "*" + WRAPPER, "vllm.service: Main process exited, status=1/FAILURE"],
        # A failed rendezvous
        ["DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 clients joined.", "*[b] ValueError: x"],
        ["[E1225 socket.cpp:9] [c10d] The client socket has timed out", "*DistNetworkError: cannot listen: EADDRINUSE"],
        ["error: ConnectFailed", "*error: NoRankCache"],
        ["*a:1:1 [0] ib.cc:9 NCCL WARN NET/IB : no device", "RuntimeError: NCCL error: unhandled system error"],
        # Hardware
        [STEP_TIMED_OUT, WRAPPER, "*Dec 25 10:00:00 spark-b kernel: NVRM: Xid (PCI:000f:01:00): 31, MMU Fault"],
        ["*[  812.123456] {1}[Hardware Error]: event severity: fatal", STEP_TIMED_OUT],
        ["*ValueError: x", "[  812.123456] NVRM: Xid (PCI:000f:01:00): 43, Ch 00000008"],
        # Tools
        ["Copying the model", "*ssh: connect to host spark-b port 22: No route to host", "Stopping"],
        ["*[node-b] ./start.sh: line 9: rsync: command not found"],
        ["df: /root/.triton: No such file or directory", *NOISE, "*cp: cannot stat 'a'", "cp: cannot stat 'b'"],
        [
            "*mkdir: cannot create directory '/x'",
            *NOISE,
            "CalledProcessError: Command 'a' returned non-zero exit status 1.",
        ],
        ["df: /root/.triton: No such file or directory", "*ValueError: x"],
        ["*docker: Error response from daemon: Conflict.", *NOISE],
        ["*Failed to initialize NVML: Driver/library version mismatch"],
        ['*time="2026-12-25T10:00:00Z" level=error msg="no such image"'],
        ["*  copy <- spark-b FAILED rc=255"],
        ["*0.512 Hunk #1 FAILED at 12.", "Error: the script failed"],
        ["*0.00.345.474 E main: failed to load the model"],
        # Nothing to blame
        ["df: /root/.triton: No such file or directory", *NOISE],
        ["bash: warning: setlocale: cannot change locale", "Ignore import error when loading a: ImportError: b"],
        ["[node-a] INFO Received: 'ValueError: why?'", "~a~ WARNING ValueError: x", "a.py:1: UserWarning: it failed"],
    ],
    ids=lambda lines: lines[0][:40],
)
def test_the_line_that_says_what_is_wrong_is_blamed(lines):
    assert first(line.removeprefix("*") for line in lines) == next(
        (line[1:] for line in lines if line[:1] == "*"), None
    )


def test_a_message_keeps_its_heading_and_its_field():
    lines = (DATA / "logs/vllm-validation.log").read_text().splitlines()
    assert explain((None, line) for line in lines).lines[:3] == lines[1:4]


def test_each_of_tensorfolds_error_names_has_a_finding_of_its_own():
    names = """NoRankCache NoKit NoMaster NoFreeSlot ContextFull PromptTooLong ShortRopeTable NoVisionKit
        MissingTritonVariant TooManyCandidates CudaFailed ConnectFailed"""
    found = {name: ids([f"error: {name}"]) for name in names.split()}
    assert found.pop("NoVisionKit") == found["NoKit"]
    assert len({only for (only,) in found.values()}) == 11

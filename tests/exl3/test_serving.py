"""What a server relies on: the same bits every time, CUDA graphs, streams, and no second copy of the weights."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from sparkgap_vllm.exl3 import DECODE_ROWS, Codebook, Linear, Spec
from sparkgap_vllm.exl3.synthetic import random_matrix
from tests.exl3.cases import DenseCase, ExpertsCase

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["dense", "experts"])
def case(request, codebook):
    """Large enough that every multiprocessor has work."""
    if request.param == "dense":
        return DenseCase([Spec(5120, 1280, 4, codebook), Spec(5120, 512, 4, codebook)])
    return ExpertsCase([(3, 3, 3)] * 16, codebook, hidden=5120, inner=1152, top_k=6)


@pytest.fixture(params=[Codebook.MUL1, Codebook.MCG])
def codebook(request):
    return request.param


def test_decode_row_is_the_same_in_any_batch(case):
    inputs = case.inputs(DECODE_ROWS)
    alone = torch.cat([case.layer(*(tensor[[row]] for tensor in inputs), torch.float32) for row in range(DECODE_ROWS)])
    for rows in (2, 5, 6, 12, 24, 33, DECODE_ROWS):
        chosen = torch.randperm(DECODE_ROWS)[:rows]
        assert torch.equal(case.layer(*(tensor[chosen] for tensor in inputs), torch.float32), alone[chosen]), rows


@pytest.mark.parametrize("rows", [6, 700, 1100])
class TestInDecodeAndPrefill:
    def test_result_is_the_same_bit_for_bit(self, case, rows):
        inputs = case.inputs(rows)
        first, *others = (case.layer(*inputs, torch.float32) for _ in range(50))
        assert all(torch.equal(other, first) for other in others)

    @pytest.mark.parametrize("poison", [torch.nan, torch.inf])
    def test_broken_row_shows_and_harms_no_other(self, case, rows, poison):
        x, *routing = case.inputs(rows)
        clean = case.layer(x, *routing)
        x[0, 3] = poison
        found = case.layer(x, *routing)
        assert not found[0].isfinite().any()
        assert torch.equal(found[1:], clean[1:])

    def test_graph_replays_follow_new_inputs_and_routing(self, case, rows):
        """Each layer's input is written by the kernel just before it, and its scratch memory is the last layer's."""
        static = case.inputs(rows)

        def chain(x, *routing):
            for turn in range(4):
                y = case.layer(x, *(tensor.roll(turn, 0) for tensor in routing))
                y = case.layer(x, *routing) + y
                x = (x + y.sum(1, keepdim=True) / 1e3).clamp(-9, 9)
            return y

        chain(*static)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = chain(*static)
        for _ in range(5):
            for tensor, fresh in zip(static, case.inputs(rows), strict=True):
                tensor.copy_(fresh)
            graph.replay()
            assert torch.equal(out, chain(*static))

    def test_one_layer_runs_on_several_streams_at_once(self, case, rows):
        batches = [case.inputs(rows) for _ in range(4)]
        expected = [case.layer(*inputs) for inputs in batches]
        streams = [torch.cuda.Stream() for _ in batches]
        torch.cuda.synchronize()
        found = []
        for stream in streams:
            with stream:
                torch.cuda._sleep(50_000_000)  # so that all the work is queued before any of it starts
        for _ in range(10):
            for stream, inputs in zip(streams, batches, strict=True):
                with stream:
                    found.append(case.layer(*inputs))
        torch.cuda.synchronize()
        assert all(torch.equal(*pair) for pair in zip(found, expected * 10, strict=True))


@pytest.mark.parametrize("rows", [1, 24, 200, 1100])
def test_layer_may_read_the_output_of_the_one_just_before(rows):
    """Kernels start before their predecessors end, so a missing wait would show here."""
    dense = DenseCase([Spec(5120, 5120, 4, Codebook.MUL1)])
    experts = ExpertsCase([(3, 3, 3)] * 16, Codebook.MUL1, hidden=5120, inner=1152, top_k=6)
    x, ids, weights = experts.inputs(rows)

    def chain(after_each):
        y = x
        for layer, *routing in [(dense.layer,), (dense.layer,), (experts.layer, ids, weights)] * 4:
            y = layer(y, *routing)
            after_each()
        return y

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(out, expected)


def test_first_use_may_be_inside_a_graph_capture():
    case = ExpertsCase([(5, 6, 7)] * 4, Codebook.MUL1, hidden=896, inner=256, top_k=2)  # kernels of its own
    inputs = case.inputs(3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case.layer(*inputs)
    graph.replay()
    assert torch.equal(out, case.layer(*inputs))


def test_layer_may_be_called_from_a_new_thread():
    case = DenseCase.small()
    (x,) = case.inputs(3)
    expected = case.layer(x)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(case.layer, x).result(), expected)


def test_weights_are_held_once():
    matrix = random_matrix(Spec(5120, 4096, 5, Codebook.MUL1))
    before = torch.cuda.memory_allocated()
    layer = Linear([matrix.spec])
    layer.load(0, matrix)
    for rows in (1, 200):
        layer(torch.ones(rows, 5120, dtype=torch.bfloat16, device="cuda"))
    assert torch.cuda.memory_allocated() - before < 1.1 * matrix.trellis.nbytes


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer from the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_compute_sanitizer_is_clean(tool):
    # API errors are left out because cuda-bindings causes some as it probes the driver. Ours raise exceptions.
    options = ["--tool", tool, "--error-exitcode=1", "--report-api-errors=no", "--print-limit=10"]
    command = ["compute-sanitizer", *options, sys.executable, "-m", "tests.exl3.every_kernel"]
    # Without torch's allocator every tensor has bounds of its own.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    run = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, (run.stdout + run.stderr)[:4000]
    assert "every kernel ran" in run.stdout

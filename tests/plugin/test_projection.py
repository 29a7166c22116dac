"""The projection for two Sparks, on a step whose weights take 24 ms there and whose all-reduces take 3.2."""

import pytest

from benchmarks import gb10

WEIGHTS = gb10.Weights(target=5_760_000_000, expert=0, drafter=0, screened=0)
GPU = gb10.Gpu(sm_cycles_a_ms=gb10.SM_CYCLES_A_MS, bytes_a_ms=gb10.BYTES_A_MS)
STEP = {"tokens": 1, "rows": 0, "distinct_experts": 0, "drafter_passes": 0, "engram_reads": 0, "gpu_ms": 6}
STEP |= {"kernels_ms": {"matrices": 6, "attention": 0, "other": 0}}


@pytest.mark.parametrize(
    ("levers_on", "wall_ms", "step_ms"), [(False, 6, 27.2), (False, 11, 32.2), (True, 11, 27.2), (True, 50, 50)]
)
def test_a_slow_host_counts_only_where_a_spark_would_wait_for_it(levers_on, wall_ms, step_ms):
    assert gb10.decode_tok_s(WEIGHTS, GPU, STEP | {"wall_ms": wall_ms}, levers_on) == pytest.approx(1e3 / step_ms)

"""The kernels against float64, row by row, before the rounding to BF16."""

import math
from dataclasses import replace

import pytest
import torch

from sparkgap_vllm.exl3 import Codebook, Linear, Spec, reference, unpacked
from tests.exl3.cases import FORMATS, TOLERANCE, DenseCase, ExpertsCase, worst_row_error

pytestmark = pytest.mark.gpu

ROWS = (1, 4, 7, 24, 64, 65, 500, 4096)
DECODE_AND_PREFILL = (6, 200)


@pytest.mark.parametrize(("codebook", "bits"), FORMATS)
@pytest.mark.parametrize("kind", [DenseCase, ExpertsCase])
def test_every_format_at_1_to_4096_rows(kind, codebook, bits):
    case = kind.small(codebook, bits)
    for rows in ROWS:
        assert case.error(*case.inputs(rows)) < TOLERANCE, rows


@pytest.mark.parametrize("kind", [DenseCase, ExpertsCase])
def test_every_row_count_through_two_prefill_tiles(kind):
    case = kind.small()
    inputs = case.inputs(300)
    exact = case.exact(*inputs)
    for rows in range(1, 301):
        found = case.layer(*(tensor[:rows] for tensor in inputs), torch.float32)
        assert worst_row_error(found, exact[:rows]) < TOLERANCE, rows


@pytest.mark.parametrize(
    ("inputs", "outputs", "bits"), [(5120, 64640, 6), (15360, 5120, 6), (32768, 128, 4), (128, 128, 8)]
)
def test_largest_and_smallest_dense_shapes(inputs, outputs, bits):
    case = DenseCase([Spec(inputs, outputs, bits, Codebook.MUL1)])
    for rows in DECODE_AND_PREFILL:
        assert case.error(*case.inputs(rows)) < TOLERANCE, rows


def test_experts_of_v41s_shape():
    case = ExpertsCase([(3, 3, 3)] * 32, Codebook.MUL1, hidden=5120, inner=1152, top_k=6)
    for rows in (1, 24, 64, 4096):
        assert case.error(*case.inputs(rows)) < TOLERANCE, rows


class TestUnpacked:
    """A dense layer's long prefill. The test of every format covers it too."""

    ROWS = unpacked.MIN_ROWS + 3

    @pytest.mark.parametrize(("codebook", "bits"), FORMATS)
    def test_weights_are_rounded_about_as_little_as_bf16_allows(self, codebook, bits):
        case = DenseCase.small(codebook, bits)
        identity = torch.eye(self.ROWS, 640, dtype=torch.bfloat16, device="cuda")
        found, exact = case.layer(identity, torch.float32), case.exact(identity)
        assert torch.equal(found, found.bfloat16().float())
        assert (found - exact).norm() < 1.1 * (exact.bfloat16() - exact).norm()

    def test_it_can_be_turned_off(self):
        case = DenseCase.small()
        case.layer.unpacks = False
        assert case.error(*case.inputs(self.ROWS)) < TOLERANCE / 4

    @pytest.mark.parametrize("widths", [(384, 384, 384), (384, 128, 256)])
    def test_parts_take_their_own_slices_and_widths(self, widths):
        case = DenseCase([Spec(640, width, bits, Codebook.MUL1) for width, bits in zip(widths, (5, 3, 5), strict=True)])
        x = torch.randn(3, self.ROWS, 640, device="cuda").bfloat16().transpose(0, 1)
        for view in (x, x.contiguous(), x[:, :1].expand_as(x)):
            assert case.error(view) < TOLERANCE
            assert worst_row_error(case.layer(view).double(), case.exact(view)) < TOLERANCE

    def test_a_large_matrix_is_unpacked_in_bands(self, monkeypatch):
        case = DenseCase([Spec(640, 384, bits, Codebook.MUL1) for bits in (5, 3, 5)])
        monkeypatch.setattr(unpacked, "BAND_BYTES", 2 * 640 * 256)
        assert case.error(*case.inputs(self.ROWS)) < TOLERANCE

    def test_rows_of_any_size_and_with_any_outlier(self):
        case = DenseCase([Spec(5120, 256, 4, Codebook.MUL1)])
        (x,) = case.inputs(self.ROWS)
        x[0] *= 1e-20
        x[1] *= 1e20
        x[2] = 0
        x[3, 77] = 1e6
        assert case.error(x) < TOLERANCE

    @pytest.mark.parametrize("codebook", Codebook)
    def test_the_rotations_do_not_overflow_when_every_weight_is_the_largest(self, codebook):
        largest = reference.codebook_values(codebook)[::257].abs().argmax() * 257  # one byte twice: a constant stream
        (matrix,) = DenseCase([Spec(15360, 128, 8, codebook)]).matrices
        matrix = replace(matrix, trellis=torch.full_like(matrix.trellis, largest.short().item()))
        layer = Linear([matrix.spec])
        layer.load(0, matrix)
        x = (1 / matrix.suh).bfloat16().repeat(self.ROWS, 1)
        assert worst_row_error(layer(x, torch.float32), reference.linear(x, matrix)) < TOLERANCE


@pytest.mark.parametrize("rows", DECODE_AND_PREFILL)
class TestInDecodeAndPrefill:
    def test_parts_take_their_own_slices_and_widths(self, rows):
        case = DenseCase([Spec(640, 384, bits, Codebook.MUL1) for bits in (5, 3, 5)])
        assert case.error(torch.randn(3, rows, 640, device="cuda").bfloat16().transpose(0, 1)) < TOLERANCE

    def test_experts_of_one_layer_may_differ_in_width(self, rows):
        case = ExpertsCase([(3, 3, 2), (2, 3, 4), (4, 3, 3), (3, 3, 3), (2, 3, 2)], Codebook.MUL1)
        assert case.error(*case.inputs(rows)) < TOLERANCE

    def test_absent_experts_add_nothing_and_repeated_ones_add_twice(self, rows):
        case = ExpertsCase.small()
        x, ids, weights = case.inputs(rows)
        ids[0], ids[1, 0], ids[2, 1], ids[3] = -1, 2**20, -(2**20), 5
        assert case.error(x, ids, weights) < TOLERANCE
        assert not case.layer(x, torch.full_like(ids, -1), weights).any()

    def test_experts_stay_accurate_when_outliers_drive_most_channels_past_the_limit(self, rows):
        case = ExpertsCase([(3, 3, 3)] * 8, Codebook.MUL1, hidden=5120, inner=1152, top_k=6)
        x, ids, weights = case.inputs(rows)
        x[:, [7, 2000]] = 2000
        assert case.error(x, ids, weights) < TOLERANCE

    def test_swiglu_limit_is_applied_and_optional(self, rows):
        case = ExpertsCase([(3, 3, 3)] * 8, Codebook.MUL1, limit=math.inf)
        inputs = case.inputs(rows)
        assert case.error(*inputs) < TOLERANCE
        case.limit = 10.0
        assert case.error(*inputs) > 10 * TOLERANCE

    @pytest.mark.parametrize("codebook", Codebook)
    def test_rows_of_any_size_and_with_any_outlier(self, rows, codebook):
        case = DenseCase([Spec(5120, 256, 4, codebook)])
        (x,) = case.inputs(rows)
        x[0] *= 1e-20
        x[1] *= 1e20
        x[2] = 0
        x[3, 77] = 1e6
        x[4] = 1
        assert case.error(x) < TOLERANCE

    @pytest.mark.parametrize("codebook", Codebook)
    def test_sums_do_not_overflow_when_a_row_lines_up_with_the_weights(self, rows, codebook):
        case = DenseCase([Spec(15360, 128, 8, codebook)])
        largest = reference.codebook_values(codebook)[::257].abs().argmax() * 257  # one byte twice: a constant stream
        matrix = case.matrices[0]
        matrix = replace(matrix, trellis=torch.full_like(matrix.trellis, largest.short().item()))
        layer = Linear([matrix.spec])
        layer.load(0, matrix)
        x = torch.zeros(rows, 15360, device="cuda")
        x[:, ::128] = 1 / matrix.suh[::128].float()  # all ones after the rotation
        x = x.bfloat16()
        assert worst_row_error(layer(x, torch.float32), reference.linear(x, matrix)) < TOLERANCE

    @pytest.mark.parametrize("kind", [DenseCase, ExpertsCase])
    def test_bf16_output_is_the_f32_output_rounded(self, rows, kind):
        case = kind.small()
        inputs = case.inputs(rows)
        assert torch.equal(case.layer(*inputs), case.layer(*inputs, torch.float32).bfloat16())

    def test_input_may_be_any_view(self, rows):
        case = DenseCase.small()
        wide = torch.randn(rows, 1281, device="cuda").bfloat16()
        for view in (wide[:, :640], wide[:, 1:641], wide[:, :1280:2], wide.repeat(1, 2)[:, 2:642]):
            assert torch.equal(case.layer(view), case.layer(view.contiguous()))

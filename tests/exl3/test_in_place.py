"""The kernels that work in place, against float64."""

import pytest
import torch

from sparkgap_vllm.in_place import Boundary, Mixer, rotate_heads

pytestmark = pytest.mark.gpu

TOLERANCE = 4e-3  # One rounding to BF16 is 1.7e-3.


def worst(found, exact):
    return float(((found - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)).max())


def random_boundary(rows, hidden):
    def draw(*shape):
        return torch.randn(shape, device="cuda")

    sizes = 10 ** draw(rows, 1)
    output, streams = (sizes * draw(rows, hidden)).bfloat16(), (sizes[:, None] * draw(rows, 4, hidden)).bfloat16()
    boundary = Boundary(output, streams, draw(rows, 4, 1).sigmoid(), draw(rows, 4, 4).softmax(1))
    return boundary, (draw(rows, 4).sigmoid(), (1 + draw(hidden) / 4).bfloat16(), 1e-20)


@pytest.mark.parametrize(("rows", "hidden"), [(1, 256), (3001, 5120)])
def test_the_streams_are_mixed_or_collapsed_or_both(rows, hidden):
    boundary, (pre, norm, epsilon) = random_boundary(rows, hidden)
    output, streams, post, comb = (each.double() for each in boundary)
    mixed = post * output[:, None] + comb.mT @ streams
    exact = torch.rms_norm((pre[..., None] * mixed).sum(1), [hidden], norm.double(), epsilon)

    collapsed = boundary.collapse(pre, norm, epsilon, updates=False)
    assert worst(collapsed, exact) < TOLERANCE and torch.equal(boundary.streams, streams)
    (other := boundary._replace(streams=boundary.streams.clone())).add()
    assert worst(other.streams, mixed) < TOLERANCE
    assert torch.equal(boundary.collapse(pre, norm, epsilon, updates=True), collapsed)
    assert torch.equal(boundary.streams, other.streams)


@pytest.mark.parametrize("splits", [1, 16])
def test_the_next_coefficients(splits):
    with torch.device("cuda"):
        mixes, squares = 9 * torch.randn(splits, 77, 24), 9000 * (0.1 + torch.rand(splits, 77))
        mixer = Mixer(0.5 + torch.rand(3), torch.randn(24), 1e-20, 1e-3, 1e-4, 2.0, 20)
    normalized = mixes.double().sum(0) * (squares.double().sum(0)[:, None] / 512).rsqrt()
    pre, post, comb = (normalized * mixer.scales[[0] * 4 + [1] * 4 + [2] * 16] + mixer.biases).split([4, 4, 16], 1)
    comb = comb.view(-1, 4, 4).softmax(2) + mixer.sinkhorn_epsilon
    for axis in [1, *[2, 1] * (mixer.iterations - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + mixer.sinkhorn_epsilon)
    exact = pre.sigmoid() + mixer.pre_epsilon, mixer.post_scale * post.sigmoid()[..., None], comb
    assert max(map(worst, mixer.coefficients(mixes, squares, 512), exact)) < 1e-5


@pytest.mark.parametrize("back", [False, True])
def test_rope_turns_the_ends_of_the_heads_and_nothing_else(back):
    padded = torch.randn(77, 40, 512, device="cuda").bfloat16()
    turns = torch.polar(torch.ones(99, 32, device="cuda"), 6 * torch.rand(99, 32, device="cuda"))
    positions, exact = torch.randint(99, (77,), device="cuda"), padded.double()
    ends = torch.view_as_complex(exact[:, :36, 448:].unflatten(2, (32, 2)))
    ends *= (turns.conj() if back else turns)[positions, None]
    rotate_heads(padded[:, :36], positions, torch.cat([turns.real, turns.imag], 1), back)
    assert worst(padded[:, :36, 448:], exact[:, :36, 448:]) < TOLERANCE
    assert torch.equal(padded[..., :448], exact[..., :448]) and torch.equal(padded[:, 36:], exact[:, 36:])

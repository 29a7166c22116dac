"""The kernels between a V4.1 layer's multiplications, against the model's definition in float64."""

import pytest
import torch

from sparkgap_vllm.exl3 import DECODE_ROWS, Codebook, Spec, reference
from sparkgap_vllm.exl3.batch import Batch
from sparkgap_vllm.exl3.synthetic import activations_with_outliers
from sparkgap_vllm.fused import between
from sparkgap_vllm.fused.between import Halfway, Heads, Norm
from sparkgap_vllm.fused.router import Router, route
from sparkgap_vllm.fused.streams import Coefficients, Mixer, mix
from tests.exl3.cases import TOLERANCE, DenseCase, ExpertsCase, worst_row_error

pytestmark = pytest.mark.gpu
ROUNDED = 4e-3  # a row's error from one rounding to BF16, at worst
HEAD, ROTARY, LIMIT = 512, 64, 10.0


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def norm_of(channels):
    return Norm((1 + 0.1 * randn(channels)).bfloat16(), 1e-20)


def normalized(x, norm):
    return x.double() * (x.double().square().mean(1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight.double()


def exact_coefficients(mixer, streams):
    flat = streams.flatten(1).double()
    mixes = flat @ mixer.projection.double().T * (flat.square().mean(1, keepdim=True) + mixer.rms_epsilon).rsqrt()
    scales = mixer.scales.repeat_interleave(torch.tensor([4, 4, 16], device="cuda"))
    pre, post, comb = (mixes * scales + mixer.biases).split([4, 4, 16], 1)
    comb = comb.view(-1, 4, 4).softmax(2) + mixer.epsilon
    for axis in [1, *[2, 1] * (mixer.iterations - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + mixer.epsilon)
    return pre.sigmoid() + mixer.epsilon, post.sigmoid()[..., None] * mixer.post_scale, comb


class Layer:
    """The matrices of a layer, each of whose kernels is given what the one before it left."""

    def __init__(self, codebook, hidden, query, inner):
        def dense(inputs, *outputs):
            return DenseCase([Spec(inputs, each, 5, codebook) for each in outputs])

        self.hidden, self.query = hidden, query
        self.latents, self.queries = dense(hidden, query, HEAD), dense(query, 1024)
        self.groups, self.outputs = dense(5 * HEAD, 640, 640, 896), dense(2176, hidden)
        self.gate_up, self.down = dense(hidden, inner, inner), dense(inner, hidden)
        self.routed = ExpertsCase([(3, 3, 3)] * 8, codebook, hidden, inner, top_k=6, limit=LIMIT)
        self.norms = [norm_of(channels) for channels in (hidden, query, HEAD)]
        self.mixer = Mixer(randn(24, 4 * hidden) * hidden**-0.5, 1 + randn(3).abs(), randn(24), 20, 1e-20, 1e-6, 2.0)
        self.cos_sin = torch.cat([(angles := randn(100, ROTARY // 2)).cos(), angles.sin()], 1)

    def inputs(self, rows):
        streams = activations_with_outliers(rows, 4, self.hidden, device="cuda")
        x, ids, weights = self.routed.inputs(rows)
        ids[1::3] = -1  # dead rows
        heads = activations_with_outliers(rows, 16, HEAD, device="cuda")  # The last is padding.
        coefficients = randn(rows, 4), randn(rows, 4, 1), randn(rows, 4, 4)
        return streams, x, heads, torch.randint(100, (rows,), device="cuda"), ids, weights, *coefficients

    def __call__(self, streams, x, heads, positions, ids, weights, *previous):
        queries = torch.full_like(heads[:, :3], torch.nan).contiguous()  # The last head is padding.
        torch.cuda.synchronize()
        batch, (norm, *latent_norms) = Batch(self.latents.layer.storage, len(x)), self.norms
        first = mix(self.mixer, streams, x, Coefficients(*previous), with_mean=True)
        normed, inputs = between.normalize_inputs(batch, first.collapsed, norm, self.latents.layer.storage)
        latents = batch.multiply(inputs)
        query, key, inputs = between.normalize_latents(batch, latents, *latent_norms, self.queries.layer.storage, first)
        between.embed_queries(batch, batch.multiply(inputs), Heads(queries, positions, self.cos_sin))
        inputs = between.rotate_heads(batch, Heads(heads, positions, self.cos_sin), self.groups.layer.storage)
        groups = batch.multiply(inputs)
        outputs = batch.multiply(between.rotate_through(batch, groups, self.outputs.layer.storage))
        outputs = batch.finish(outputs, None, torch.float32)

        second = mix(self.mixer, streams, None, Coefficients(None, None, None))
        for_experts, inputs = between.normalize_inputs(batch, second.collapsed, norm, self.gate_up.layer.storage)
        shared = Halfway(batch, batch.multiply(inputs), self.down.layer.storage)
        gate_up, down = self.routed.layer.storages
        routed = Batch(gate_up, len(x), ids)
        inputs = between.gate_experts(
            Halfway(routed, routed.project(gate_up, for_experts), down), shared, LIMIT, second
        )
        experts = between.sum_experts(
            routed, routed.multiply(inputs[0]), weights, batch.multiply(inputs[1], at_once=True)
        )
        found = {"streams": first.streams, "collapsed": first.collapsed, "mean": first.mean, "normed": normed}
        found |= {"query": query, "key": key, "queries": queries, "outputs": outputs}
        found |= {"first_stream": second.collapsed, "for_experts": for_experts, "experts": experts}
        for boundary, mixed in enumerate((first, second)):
            found |= {(boundary, name): values for name, values in mixed.coefficients._asdict().items()}
        return found

    def turned(self, heads, positions, direction):
        cosines, sines = self.cos_sin[positions, None].double().chunk(2, 2)
        pairs = torch.view_as_complex(heads.double().unflatten(2, (-1, 2)))
        pairs[..., -ROTARY // 2 :] *= torch.complex(cosines, direction * sines)
        return torch.view_as_real(pairs).flatten(2)

    def exact(self, found, streams, x, heads, positions, ids, weights, pre, post, comb):
        """Where a value is stored in BF16, the next step starts from the stored one."""
        norm, query_norm, key_norm = self.norms
        query, key = self.latents.exact(found["normed"]).split([self.query, HEAD], 1)
        queries = torch.nn.functional.pad(self.queries.exact(found["query"]), (0, HEAD)).view(-1, 3, HEAD)
        groups = self.turned(heads[:, :15], positions, -1).view(len(x), 3, -1)
        matrices = [*self.gate_up.matrices, *self.down.matrices]
        every_row = torch.zeros_like(ids[:, :1]), torch.ones_like(weights[:, :1])
        shared = reference.experts(found["for_experts"], *every_row, lambda _: matrices, LIMIT)
        exact = {
            "streams": comb.double().mT @ streams.double() + post.double() * x[:, None],
            "collapsed": (pre[..., None] * found["streams"].double()).sum(1),
            "mean": found["streams"].double().mean(1),
            "normed": normalized(found["collapsed"], norm),
            "query": normalized(query, query_norm),
            "key": normalized(key, key_norm),
            "queries": self.turned(queries, positions, 1),
            "outputs": self.outputs.exact(self.groups.exact(groups)),
            "first_stream": streams[:, 0].double(),
            "for_experts": normalized(streams[:, 0], norm),
            "experts": self.routed.exact(found["for_experts"], ids, weights) + shared,
        }
        for boundary, mixed in enumerate((found["streams"], streams)):
            names = ((boundary, name) for name in Coefficients._fields)
            exact |= dict(zip(names, exact_coefficients(self.mixer, mixed), strict=True))
        return exact


@pytest.fixture(scope="module", params=[(Codebook.MUL1, 5120, 1280, 1152), (Codebook.MCG, 384, 128, 256)], ids=str)
def layer(request):
    torch.manual_seed(0)
    return Layer(*request.param)


@pytest.mark.parametrize("rows", [1, 6, 9, 32, DECODE_ROWS])
def test_each_value_is_within_its_rounding_of_float64(layer, rows):
    found = layer(*(inputs := layer.inputs(rows)))
    exact = layer.exact(found, *inputs)
    errors = {name: worst_row_error(found[name].flatten(1), exact[name].flatten(1)) for name in found}
    print(errors)
    for name, error in errors.items():
        is_coefficient = isinstance(name, tuple)
        assert error < (1e-4 if is_coefficient else ROUNDED if found[name].dtype == torch.bfloat16 else TOLERANCE), name


def test_a_rows_results_are_the_same_in_every_run_and_beside_any_other_rows(layer):
    together = layer(*(inputs := layer.inputs(DECODE_ROWS)))
    for rows in [slice(None)] * 20 + [slice(0, 1), slice(5, 11), slice(3, 35)]:
        again = layer(*(tensor[rows].clone() for tensor in inputs))
        assert [name for name in together if not again[name].equal(together[name][rows])] == []


@pytest.mark.parametrize(("experts", "hidden", "top_k"), [(384, 5120, 6), (128, 5120, 3), (40, 640, 6)])
@pytest.mark.parametrize(("rows", "token_type"), [(1, torch.int32), (13, torch.int64), (DECODE_ROWS, torch.int32)])
def test_the_router_chooses_and_weighs_as_float64_does(experts, hidden, top_k, rows, token_type):
    matrix, biases = (randn(experts, hidden) * 3 * hidden**-0.5).bfloat16(), 0.3 * randn(2, experts)
    matrix[5], biases[:, [2, 5]] = matrix[2], 1  # a tie
    router = Router(norm := norm_of(hidden), matrix, *biases, range(3, 8), top_k, 1.5)
    x, tokens = activations_with_outliers(rows, hidden, device="cuda"), torch.arange(rows, device="cuda") % 10
    torch.cuda.synchronize()
    ids, weights = route(router, x, tokens.to(token_type), is_dead := tokens == 9)

    scores = torch.nn.functional.softplus(normalized(x, norm) @ matrix.double().T).sqrt()
    scores[:, 5] = scores[:, 2]
    biased = scores + biases[((tokens >= 3) & (tokens < 8)).long()]
    best = biased.sort(descending=True, stable=True).indices[:, :top_k]
    exact = 1.5 * scores.gather(1, best) / scores.gather(1, best).sum(1, keepdim=True)
    assert ids.equal(best.masked_fill(is_dead[:, None], -1).int())
    assert (weights - exact.masked_fill(is_dead[:, None], 0)).abs().max() < 1e-5
    assert route(router, x[:1], tokens[:1], None)[1].equal(weights[:1])

"""The drafts' kernels by themselves, in Triton's interpreter or on a GPU. Each function returns a test's figures."""

import random
from types import SimpleNamespace

import torch
from vllm.models.deepseek_v41.common.ops.fused_compress_quant_cache import fused_save_compress_norm
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from benchmarks.draft_policy import Policy, matches
from sparkgap_vllm.adapter.v41.drafts.choice import Choice
from sparkgap_vllm.adapter.v41.drafts.markov import MarkovScreen
from sparkgap_vllm.adapter.v41.drafts.options import DraftOptions

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def on_device(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def choice_over(contexts, options):
    width = max(map(len, contexts))
    tokens = on_device([[*context, *[0] * (width - len(context))] for context in contexts], torch.int32)
    requests = SimpleNamespace(max_num_reqs=len(contexts), device=DEVICE, all_token_ids=SimpleNamespace(gpu=tokens))
    requests.total_len = SimpleNamespace(gpu=on_device(list(map(len, contexts)), torch.int32))
    return Choice(options, requests), requests.total_len.gpu


def edited_copy(rng, size, padding):
    """A file, other text, and the file again with edits. Few distinct tokens make many short matches."""
    file = rng.choices(range(12), k=size)
    return [*file, *rng.choices(range(12), k=padding), *(token + (rng.random() < 0.04) for token in file)]


def chosen_and_expected(seed, steps, padding=0, streams=2, size=90, **levers):
    """The kernels' drafts and the plain policy's, as streams in shuffled slots go through a copy."""
    rng, options = random.Random(seed), DraftOptions(block=5, **levers)
    texts = [edited_copy(rng, size, padding) for _ in range(streams)]
    first, slots = size + padding + 1, rng.sample(range(streams), streams)
    found = [list(matches(text, first)) for text in texts]
    (choice, lengths), policies, pairs = choice_over(texts, options), [Policy(options, streams) for _ in texts], []
    for length in sorted(rng.sample(range(first, len(texts[0]) - 5), steps)):
        drafted = [[token + (rng.random() < 0.15) for token in texts[slot][length:][:5]] for slot in slots]
        confidences = on_device([[rng.betavariate(1.5, 0.5) for _ in range(5)] for _ in slots])
        lengths.fill_(length)
        chosen = choice(on_device(slots), on_device(drafted), confidences).tolist()
        for slot, row, *dspark in zip(slots, chosen, drafted, confidences.tolist(), strict=True):
            expected = policies[slot].choose(texts[slot][:length], found[slot][length - first], *dspark)
            pairs.append((row, expected + [-1] * (options.widest - len(expected))))
    return pairs


def lengths_for(confidences):
    choice, _ = choice_over([[0]] * len(confidences), DraftOptions(block=5, copy_drafts=0))
    tokens = torch.ones(len(confidences), 5, dtype=torch.int64, device=DEVICE)
    return [int((choice(on_device([0]), tokens, on_device([each])) >= 0).sum()) for each in confidences]


def markov_chains(vocabulary, rank, streams):
    """The share of the screen's drafts that are the exact argmax, and whether it returns the right embeddings.

    The matrix has heavy tails and uneven columns, and its bias is as large as the logits.
    """
    torch.manual_seed(0)
    embeddings = torch.randn(vocabulary, rank, device=DEVICE).bfloat16()
    matrix = torch.randn(vocabulary, rank, device=DEVICE) * torch.randn(vocabulary, rank, device=DEVICE).mul(0.3).exp()
    matrix = ((matrix + 1) / torch.arange(1, rank + 1, device=DEVICE).sqrt()).bfloat16()
    logits = 2 * torch.randn(streams, 5, vocabulary, device=DEVICE).bfloat16()
    anchors = torch.randint(vocabulary, (streams,), device=DEVICE)
    out = torch.zeros(streams, 5, dtype=torch.int64, device=DEVICE)
    before = MarkovScreen(embeddings, matrix)(logits, anchors, out)
    exact = (logits.float() + before.float() @ matrix.float().T).argmax(2)
    return (out == exact).float().mean().item(), before.equal(embeddings[torch.cat([anchors[:, None], out[:, :4]], 1)])


def wrong_pairs(ring_rows, accepted=(1, 1, 2, 31, 32, 1, 1)):
    """Pairs that vLLM's compressor gets wrong, when steps of 32 rows keep only so many each."""
    torch.manual_seed(0)
    tokens = torch.randn(sum(accepted) + 32, 1024, device=DEVICE)

    def pool(rows, first, ring):
        positions = torch.arange(first, first + len(rows), device=DEVICE)
        latent = torch.zeros(len(rows), 512, dtype=torch.bfloat16, device=DEVICE)
        request = on_device([0, len(rows)], torch.int32), torch.zeros_like(positions, dtype=torch.int32)
        norm = torch.ones_like(latent[0]), 1e-6
        fused_save_compress_norm(rows, positions, ring, positions % ring_rows, *request, *norm, 2, latent)
        return latent

    ring, first, found = torch.zeros(1, ring_rows, 1024, device=DEVICE), 0, []
    for count in accepted:
        rows = torch.cat([tokens[first : first + count], torch.randn(32 - count, 1024, device=DEVICE)])
        found.append(pool(rows, first, ring)[:count])
        first += count
    return int((torch.cat(found) != pool(tokens[:first], 0, ring)).any(1).sum())


class Bigrams:
    """A model, a drafter and a confidence head over four tokens, each of which reads only the token before."""

    model = torch.tensor([[4, 3, 2, 1], [1, 6, 2, 1], [2, 1, 1, 6], [3, 3, 3, 1]], device=DEVICE) / 10
    drafter = torch.tensor([[3, 3, 3, 1], [2, 4, 2, 2], [1, 1, 4, 4], [6, 2, 1, 1]], device=DEVICE) / 10
    confidence = torch.tensor([0.8, 0.99, 0.05, 0.7], device=DEVICE)


def sampling_error(streams, source, looks_ahead=False):
    """How many standard errors the first two tokens after token 0 lie from the model's distribution, at the most.

    `source` is "greedy", "sampled" or "copied". `looks_ahead` plants a fault: a draft's confidence has seen it.
    """
    torch.manual_seed(0)
    options = DraftOptions(block=5, copy_drafts=31 * (source == "copied"), draft_row_cost=0.2 / streams)
    choice, _ = choice_over([[0, 1, 1, 2, 3] * 12 + [0]] * streams, options)
    slots = torch.arange(streams, device=DEVICE)
    chain = torch.zeros(streams, 6, dtype=torch.int64, device=DEVICE)
    for n in range(5):
        odds = Bigrams.drafter[chain[:, n]]
        chain[:, n + 1] = odds.multinomial(1)[:, 0] if source == "sampled" else odds.argmax(1)
    confidences = Bigrams.confidence[chain[:, 1:] if looks_ahead else chain[:, :-1]] * (
        0.1 if source == "copied" else 1
    )
    drafts = choice(slots, chain[:, 1:].contiguous(), confidences)
    assert bool(choice.is_copy.all()) == (source == "copied")

    rows, width = torch.cat([chain[:, :1], drafts], 1), options.widest + 1
    # A dead row's logits are wrong, as they are without experts.
    logits = torch.where(rows[..., None] >= 0, Bigrams.model.log()[rows], on_device([9.0, 0, 0, 0])).flatten(0, 1)
    cache = SimpleNamespace(values=Bigrams.drafter.log()[chain[:, :-1]], row_mapping=None)
    places = torch.arange(width, device=DEVICE).repeat(streams)
    sampled, counts = rejection_sample(
        *(logits, cache if source == "sampled" else None, rows.flatten().int()),
        *(width * torch.arange(streams + 1, dtype=torch.int32, device=DEVICE), places, slots),
        *(slots.repeat_interleave(width), places.int(), torch.ones(streams, device=DEVICE)),
        *(torch.randint(2**62, (streams,), device=DEVICE), options.widest),
    )
    # Where the step gave one token, the next step gives the second.
    second = torch.where(counts > 1, sampled[:, 1], Bigrams.model[sampled[:, 0]].multinomial(1)[:, 0])
    seen = torch.bincount(4 * sampled[:, 0] + second, minlength=16) / streams
    exact = (Bigrams.model[0][:, None] * Bigrams.model).flatten()
    return ((seen - exact).abs() / (exact * (1 - exact) / streams).sqrt()).max().item()

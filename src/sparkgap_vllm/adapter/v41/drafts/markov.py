"""DSpark's greedy Markov chain, reading a quarter of its matrix's bytes.

Each draft is the argmax of the drafter's logits plus a bias, the product of a 66 MB matrix and the token before. Here a
4-bit copy of the matrix screens the vocabulary, and the best tokens of each tile are scored again with the real rows.
The copy takes 17 MB, so a GB10's L2 cache can keep it from one draft to the next.
"""

import torch
from vllm.triton_utils import tl, triton

TILE, FINALISTS, GROUP = tl.constexpr(128), tl.constexpr(2), tl.constexpr(4)  # tokens; of each tile; tiles
STREAMS = tl.constexpr(16)  # the fewest rows that a product on tensor cores takes
MIDDLE = tl.constexpr(7.5)  # of the codes 0 to 15
ROWS_AT_ONCE = 8192


class MarkovScreen:
    def __init__(self, embeddings: torch.Tensor, matrix: torch.Tensor) -> None:
        """Both are [vocabulary, rank], and the rank is a power of two from 32."""
        self._embeddings, self._matrix = embeddings, matrix
        # A column's mean adds the same to every token, and its spread can move to the embedding.
        spread, mean = (each.float() for each in torch.std_mean(matrix, 0))
        self._spreads = (spread / spread.max()).nan_to_num(1).clamp(min=1e-6)
        packed = [_pack((rows.float() - mean) / self._spreads) for rows in torch.split(matrix, ROWS_AT_ONCE)]
        self._codes, self._scales = (torch.cat(each) for each in zip(*packed, strict=True))

    def __call__(self, logits: torch.Tensor, anchors: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Fills `out`, [streams, drafts], from logits of [streams, drafts, vocabulary] and each stream's last token.

        Returns the embedding of the token before each draft, which the confidence head reads.
        """
        (streams, drafts, vocabulary), rank = logits.shape, self._matrix.shape[1]
        tiles = triton.cdiv(vocabulary, TILE.value)
        groups = triton.cdiv(tiles, GROUP.value)
        # By draft and then stream. Its first row is the anchors.
        chain = torch.empty(drafts + 1, streams, dtype=torch.int64, device=logits.device)
        chain[0] = anchors
        biases = torch.empty(streams, vocabulary, dtype=torch.float32, device=logits.device)
        scores = torch.empty(streams, groups, dtype=torch.float32, device=logits.device)
        tokens = torch.empty_like(scores, dtype=torch.int32)
        for draft in range(drafts):
            step, sizes = (chain, draft, streams, self._embeddings), (vocabulary, rank)
            _screen[tiles, triton.cdiv(streams, STREAMS.value)](
                biases, *step, self._spreads, self._codes, self._scales, *sizes
            )
            _rescore[groups, streams](scores, tokens, biases, logits, *logits.stride()[:2], *step, self._matrix, *sizes)
            _pick[(streams,)](chain, draft, scores, tokens, groups, triton.next_power_of_2(groups))
        out.copy_(chain[1:].T)
        return self._embeddings[chain[:-1].T]


def _pack(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A byte has the code of a column of the first half below that of the second. Each row has a scale."""
    scales = rows.abs().amax(1).clamp(min=1e-30) / MIDDLE.value
    low, high = (rows / scales[:, None] + MIDDLE.value).round().clamp(0, 15).to(torch.uint8).chunk(2, 1)
    return low | high << 4, scales


@triton.jit
def _product(codes, embedding, spreads, column):
    values = tl.load(embedding[None, :] + column).to(tl.float32) * tl.load(spreads + column)
    sixteen_more = (codes.to(tl.uint16) << 6 | 0x4C00).to(tl.uint16).to(tl.float16, bitcast=True)  # with no conversion
    return tl.dot(sixteen_more - tl.full([1, 1], 16 + MIDDLE, tl.float16), values.to(tl.float16))


@triton.jit(do_not_specialize=["draft", "streams"])
def _screen(
    biases, chain, draft, streams, embeddings, spreads, codes, scales, VOCABULARY: tl.constexpr, RANK: tl.constexpr
):
    """The rough biases of one tile of tokens."""
    token, stream = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * STREAMS + tl.arange(0, STREAMS)
    half, is_stream, is_token = tl.arange(0, RANK // 2), stream < streams, token < VOCABULARY
    packed = tl.load(codes + token[:, None] * (RANK // 2) + half[None, :], mask=is_token[:, None], other=0)
    scale = tl.load(scales + token, mask=is_token, other=0.0)
    embedding = embeddings + tl.load(chain + draft * streams + stream, mask=is_stream, other=0) * RANK
    bias = _product(packed & 15, embedding, spreads, half[:, None])
    bias += _product(packed >> 4, embedding, spreads, half[:, None] + RANK // 2)
    to = biases + stream[None, :] * VOCABULARY + token[:, None]
    tl.store(to, bias * scale[:, None], mask=is_token[:, None] & is_stream[None, :])


@triton.jit(do_not_specialize=["draft", "streams"])
def _rescore(
    scores,
    tokens,
    biases,
    logits,
    stream_stride,
    draft_stride,
    chain,
    draft,
    streams,
    embeddings,
    matrix,
    VOCABULARY: tl.constexpr,
    RANK: tl.constexpr,
):
    """One stream's best token of a group of tiles, and its exact score."""
    group, stream, whole = tl.program_id(0), tl.program_id(1), tl.arange(0, RANK)[None, :]
    first = (group * GROUP + tl.arange(0, GROUP)) * TILE
    token, base = first[:, None] + tl.arange(0, TILE)[None, :], logits + stream * stream_stride + draft * draft_stride
    values = tl.load(embeddings + tl.load(chain + draft * streams + stream) * RANK + whole).to(tl.float32)
    rough = tl.load(biases + stream * VOCABULARY + token, mask=token < VOCABULARY, other=-float("inf"))
    rough += tl.load(base + token, mask=token < VOCABULARY, other=0.0)
    rough = tl.where(rough == rough, rough, -float("inf"))

    best_score, best = tl.full([GROUP], -float("inf"), tl.float32), tl.full([GROUP], 0, tl.int32)
    for _ in tl.static_range(FINALISTS):
        finalist = tl.minimum(first + tl.argmax(rough, 1), VOCABULARY - 1)
        rough = tl.where(token == finalist[:, None], -float("inf"), rough)
        row = tl.load(matrix + finalist[:, None] * RANK + whole).to(tl.float32)
        score = tl.sum(values * row, 1) + tl.load(base + finalist).to(tl.float32)
        best = tl.where(score > best_score, finalist, best)
        best_score = tl.where(score > best_score, score, best_score)
    top = tl.max(best_score)
    tl.store(scores + stream * tl.num_programs(0) + group, top)
    tl.store(tokens + stream * tl.num_programs(0) + group, tl.min(tl.where(best_score == top, best, VOCABULARY - 1)))


@triton.jit(do_not_specialize=["draft"])
def _pick(chain, draft, scores, tokens, GROUPS: tl.constexpr, LANES: tl.constexpr):
    stream, group = tl.program_id(0), tl.arange(0, LANES)
    best = tl.argmax(tl.load(scores + stream * GROUPS + group, mask=group < GROUPS, other=-float("inf")), 0)
    token = tl.load(tokens + stream * GROUPS + tl.minimum(best, GROUPS - 1))
    tl.store(chain + (draft + 1) * tl.num_programs(0) + stream, token.to(tl.int64))

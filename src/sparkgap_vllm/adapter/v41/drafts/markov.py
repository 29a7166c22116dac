"""DSpark's greedy Markov chain, reading a quarter of its matrix's bytes.

Each draft is the argmax of the drafter's logits plus a bias, the product of a 66 MB matrix and the token before. Here a
4-bit copy of the matrix screens the vocabulary, and the best tokens of each tile are scored again with the real rows.
The copy takes 17 MB, so a GB10's L2 cache can keep it from one draft to the next.
"""

import torch
from vllm.triton_utils import tl, triton

TILE, FINALISTS = tl.constexpr(128), tl.constexpr(2)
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
        # By draft and then stream. Its first row is the anchors.
        chain = torch.empty(drafts + 1, streams, dtype=torch.int64, device=logits.device)
        chain[0] = anchors
        scores = torch.empty(streams, tiles, dtype=torch.float32, device=logits.device)
        tokens = torch.empty_like(scores, dtype=torch.int32)
        weights = self._embeddings, self._spreads, self._codes, self._scales, self._matrix
        for draft in range(drafts):
            grid = tiles, triton.cdiv(streams, STREAMS.value)
            _screen[grid](
                scores, tokens, logits, *logits.stride()[:2], chain, draft, streams, *weights, vocabulary, rank
            )
            _pick[(streams,)](chain, draft, scores, tokens, tiles, triton.next_power_of_2(tiles))
        out.copy_(chain[1:].T)
        return self._embeddings[chain[:-1].T]


def _pack(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A byte has the code of a column of the first half below that of the second. Each row has a scale."""
    scales = rows.abs().amax(1).clamp(min=1e-30) / MIDDLE.value
    low, high = (rows / scales[:, None] + MIDDLE.value).round().clamp(0, 15).to(torch.uint8).chunk(2, 1)
    return low | high << 4, scales


@triton.jit
def _product(embedding, spreads, column, codes):
    values = tl.load(embedding[:, None] + column).to(tl.float32) * tl.load(spreads + column)
    return tl.dot(values.to(tl.float16), tl.trans((codes.to(tl.float32) - MIDDLE).to(tl.float16)))


@triton.jit(do_not_specialize=["draft", "streams"])
def _screen(
    scores,
    tokens,
    logits,
    stream_stride,
    draft_stride,
    chain,
    draft,
    streams,
    embeddings,
    spreads,
    codes,
    scales,
    matrix,
    VOCABULARY: tl.constexpr,
    RANK: tl.constexpr,
):
    """Each stream's best token of one tile, and its exact score."""
    tile, stream = tl.program_id(0), tl.program_id(1) * STREAMS + tl.arange(0, STREAMS)
    token, half, whole = tile * TILE + tl.arange(0, TILE), tl.arange(0, RANK // 2)[None, :], tl.arange(0, RANK)[None, :]
    is_stream, is_token = stream < streams, token < VOCABULARY
    embedding = embeddings + tl.load(chain + draft * streams + stream, mask=is_stream, other=0) * RANK
    base = logits + stream * stream_stride + draft * draft_stride

    packed = tl.load(codes + token[:, None] * (RANK // 2) + half, mask=is_token[:, None], other=0)
    bias = _product(embedding, spreads, half, packed & 15) + _product(embedding, spreads, half + RANK // 2, packed >> 4)
    rough = bias * tl.load(scales + token, mask=is_token, other=0.0)[None, :]
    rough += tl.load(base[:, None] + token[None, :], mask=is_stream[:, None] & is_token[None, :], other=0.0)
    rough = tl.where(is_token[None, :] & (rough == rough), rough, -float("inf"))

    values = tl.load(embedding[:, None] + whole).to(tl.float32)
    best_score, best = tl.full([STREAMS], -float("inf"), tl.float32), tl.full([STREAMS], 0, tl.int32)
    for _ in tl.static_range(FINALISTS):
        finalist = tl.minimum(tile * TILE + tl.argmax(rough, 1), VOCABULARY - 1)
        rough = tl.where(token[None, :] == finalist[:, None], -float("inf"), rough)
        row = tl.load(matrix + finalist[:, None] * RANK + whole, mask=is_stream[:, None], other=0.0).to(tl.float32)
        score = tl.sum(values * row, 1) + tl.load(base + finalist, mask=is_stream, other=0.0).to(tl.float32)
        best = tl.where(score > best_score, finalist, best)
        best_score = tl.where(score > best_score, score, best_score)
    tl.store(scores + stream * tl.num_programs(0) + tile, best_score, mask=is_stream)
    tl.store(tokens + stream * tl.num_programs(0) + tile, best, mask=is_stream)


@triton.jit(do_not_specialize=["draft"])
def _pick(chain, draft, scores, tokens, TILES: tl.constexpr, LANES: tl.constexpr):
    stream, tile = tl.program_id(0), tl.arange(0, LANES)
    best = tl.argmax(tl.load(scores + stream * TILES + tile, mask=tile < TILES, other=-float("inf")), 0)
    token = tl.load(tokens + stream * TILES + tl.minimum(best, TILES - 1))
    tl.store(chain + (draft + 1) * tl.num_programs(0) + stream, token.to(tl.int64))

"""A prompt's length in tokens: judged by its size, or counted by the engine's tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sparkgap.gateway.apis.base import Api, Json
from sparkgap.gateway.upstream import Upstream

BYTES_PER_TOKEN, TOKENS_PER_IMAGE = 4, 1024
TEMPLATE_TOKENS = 16  # the most that a chat template puts around a message or a part
MEDIA = ("image_url", "image", "input_image", "input_audio", "audio_url", "video_url")
TEMPLATE_FIELDS = ["messages", "system", "tools", "chat_template_kwargs"]
# Those of the routes that embed or rank. The engine reads each of their texts by itself.
BATCH_FIELDS = ("input", "query", "queries", "documents", "text_1", "text_2")
# Tokenizers take some 200 bytes of memory a character, and the engine's runs beside the model.
PIECE_CHARS = 2**19


@dataclass
class Prompt:
    texts: list[str] = field(default_factory=list)
    text_bytes: int = 0
    other_tokens: int = 0  # token ids and images
    parts: int = 0

    @classmethod
    def of(cls, body: Json, api: Api) -> "Prompt":
        """The prompt of a request that generates, or else the longest of its inputs."""
        if api.path:
            return cls._of([body.get(name) for name in api.prompt_fields])
        inputs = [body.get("messages")]
        for value in map(body.get, BATCH_FIELDS):
            inputs += value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]
        return max((cls._of([each]) for each in inputs), key=lambda prompt: prompt.most)

    @classmethod
    def _of(cls, pending: list[object]) -> "Prompt":
        prompt = cls()
        while pending:  # A `match` would be slower.
            if isinstance(item := pending.pop(), str):
                prompt.texts.append(item)
                prompt.text_bytes += len(item) if item.isascii() else len(item.encode(errors="replace"))
            elif isinstance(item, dict) and item.get("type") in MEDIA:
                prompt.other_tokens += TOKENS_PER_IMAGE
            elif isinstance(item, dict):
                pending += item.values()
                prompt.parts += 1
            elif isinstance(item, list):
                pending += item
            elif isinstance(item, int):
                prompt.other_tokens += 1
        return prompt

    @property
    def estimate(self) -> int:
        return self.text_bytes // BYTES_PER_TOKEN + self.other_tokens

    @property
    def most(self) -> int:
        """What no tokenizer exceeds, since a token holds a byte at least."""
        return self.text_bytes + self.other_tokens + self.parts * TEMPLATE_TOKENS

    def pieces(self) -> Iterator[str]:
        """All its text, in pieces of up to twice PIECE_CHARS."""
        batch, size = [], 0
        for text in self.texts:
            for start in range(0, len(text), PIECE_CHARS):
                batch.append(text[start : start + PIECE_CHARS])
                if (size := size + len(batch[-1])) >= PIECE_CHARS:
                    yield "\n".join(batch)
                    batch, size = [], 0
        if batch:
            yield "\n".join(batch)


async def count_tokens(upstream: Upstream, api: Api, body: Json, enough: float) -> int:
    """Asks the engine for the prompt's length, and stops counting past `enough`. If it cannot tell, the estimate."""
    prompt = Prompt.of(body, api)
    # Only a short conversation is sent as it is, which gets the template's tokens counted too.
    if "messages" in body and prompt.text_bytes <= PIECE_CHARS and prompt.other_tokens < TOKENS_PER_IMAGE:
        question = {name: body[name] for name in TEMPLATE_FIELDS if name in body}
        if count := await upstream.count_tokens(api.count_path, question):
            return count
    total = prompt.other_tokens
    for piece in prompt.pieces():
        if (count := await upstream.count_tokens("/tokenize", {"prompt": piece})) is None:
            return prompt.estimate
        if (total := total + count) > enough:
            break
    return total

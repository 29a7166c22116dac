"""Long prompts of varied English.

One repeated token would flatter prefill by 9 to 20%: it routes to few experts and reads few Engram rows.
"""

import random
import re
import tomllib
from functools import cache
from importlib.resources import files

SLOT = re.compile(r"\{(\w+)\}")
SENTENCES_PER_PARAGRAPH = 6


def filler(chars: int, seed: int) -> str:
    """At most `chars` characters. The seed comes first, so that two texts share no prefix."""
    rng = random.Random(seed)
    shapes = _sentence_shapes()
    paragraphs = [f"{seed:x}"]
    length = len(paragraphs[0])
    while length < chars:
        chosen = rng.choices(shapes, k=SENTENCES_PER_PARAGRAPH)
        paragraphs.append(" ".join("".join(map(rng.choice, shape)) for shape in chosen))
        length += len(paragraphs[-1]) + 1
    return "\n".join(paragraphs)[:chars]


def planted(text: str, sentences: dict[float, str]) -> str:
    """The text with each sentence on a line of its own, at that fraction of its length."""
    pieces, start = [], 0
    for depth, sentence in sorted(sentences.items()):
        cut = max(start, text.rfind(". ", 0, int(len(text) * depth)) + 1)
        pieces += [text[start:cut], sentence]
        start = cut
    return "\n".join([*pieces, text[start:]])


@cache
def _sentence_shapes() -> list[list[list[str]]]:
    """Each shape is a row of alternatives; fixed words are a choice of one."""
    source = tomllib.loads(files(__package__).joinpath("filler.toml").read_text(encoding="utf-8"))
    words = {slot: text.split() for slot, text in source["words"].items()}
    words["number"] = [str(number) for number in range(2, 2000)]
    words["name"] = [(start + end).title() for start in words["name_start"] for end in words["name_end"]]
    return [
        [words[part] if position % 2 else [part] for position, part in enumerate(SLOT.split(shape))]
        for shape in source["shapes"]
    ]

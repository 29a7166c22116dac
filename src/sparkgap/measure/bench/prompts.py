"""Decode prompts. A drafter guesses each kind with different ease, so each has its own speed.

Changing one makes stored results incomparable: add a kind instead.
"""

from importlib.resources import files

SUBJECTS = {
    "prose": (
        "Write a long, detailed essay in plain paragraphs about {}.",
        "how rivers shape the land; why bread rises; the history of the bicycle; how bees find flowers; "
        "life on a night train; why languages borrow words; how lighthouses were kept; what makes a city walkable; "
        "the making of paper; how tides work; learning an instrument late in life; the trade in salt; "
        "how forests recover from fire; why maps distort the world; the first weather forecasts; how sleep aids memory",
    ),
    "code": (
        "Write a complete Python module, with type hints, docstrings and unit tests, that implements {}. Only code.",
        "a least-recently-used cache; a prefix tree; a token-bucket rate limiter; a parser for arithmetic; "
        "shortest paths in a weighted graph; a binary heap; an event emitter; a bank ledger with transfers; "
        "a sudoku solver; a ring buffer; a topological sort; run-length encoding; a matrix class; "
        "a retry decorator; a union-find structure; a reader for INI files",
    ),
    "structured": (
        "Write the {} times table from 1 to 300, one line each, in the form 'a x b = c'. Nothing else.",
        "; ".join(str(number) for number in range(2, 18)),
    ),
    "json": (
        "Write a JSON array of 60 invented {}, each an object with an id and five other fields. Only JSON.",
        "library books; weather readings; train departures; shop orders; hotel rooms; football matches; houseplants; "
        "parcels; bank payments; museum exhibits; job adverts; recipes; used cars; songs; support tickets; flights",
    ),
}
REWRITE = "rewrite"
KINDS = (*SUBJECTS, REWRITE)

RENAME = "```python\n{}\n```\n\nRename `due` to `deadline` in this file, and write the whole file again. Only code."
BETWEEN_FUNCTIONS = "\n\n\n"
CHARS_PER_TOKEN = 5  # more than code has, so that a reply ends before its file does
MOST_REWRITE_TOKENS = 1200  # A longer reply could run past the end of all the code, and be no rewrite from there.


def prompts(kind: str, streams: int, reply_tokens: int) -> list[str]:
    """A different prompt for each stream, since equal ones would share experts and flatter the batch."""
    if kind == REWRITE:
        template, subjects = RENAME, _files_to_rewrite(reply_tokens * CHARS_PER_TOKEN)
    else:
        template, subjects = SUBJECTS[kind][0], SUBJECTS[kind][1].split("; ")
    takes = (divmod(stream, len(subjects)) for stream in range(streams))
    return [template.format(subjects[index]) + (f" Give version {take + 1}." if take else "") for take, index in takes]


def _files_to_rewrite(chars: int) -> list[str]:
    """Files of at least `chars` characters, if there is that much code. Each starts at another function."""
    functions = files(__package__).joinpath("rewrite.txt").read_text(encoding="utf-8").strip().split(BETWEEN_FUNCTIONS)
    texts = []
    for first in range(len(functions)):
        text, *rest = functions[first:] + functions[:first]
        while rest and (len(text) < chars or "due" not in text):
            text += BETWEEN_FUNCTIONS + rest.pop(0)
        texts.append(text)
    return texts

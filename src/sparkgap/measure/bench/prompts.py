"""Decode prompts. A drafter guesses each kind with different ease, so each has its own speed.

Changing one makes stored results incomparable: add a kind instead.
"""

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
KINDS = tuple(SUBJECTS)


def prompts(kind: str, streams: int) -> list[str]:
    """A different prompt for each stream, since equal ones would share experts and flatter the batch."""
    template, listed = SUBJECTS[kind]
    subjects = listed.split("; ")
    takes = (divmod(stream, len(subjects)) for stream in range(streams))
    return [template.format(subjects[index]) + (f" Give version {take + 1}." if take else "") for take, index in takes]

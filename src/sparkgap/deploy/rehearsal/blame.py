"""Tells whether the real model would meet an error of the small one. Only a cause that is known to be so stops `up`."""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile
from typing import Literal

from sparkgap.checks.explain import Explanation
from sparkgap.deploy.rehearsal.knowledge import knowledge

# `own`: it is of the rehearsal's making, and says nothing of the real launch.
Blame = Literal["certain", "unsure", "own"]


def blame(
    found: Explanation, log: Iterable[str], *, generated: bool, flags: Collection[str], folders: Collection[str]
) -> Blame:
    """`flags` are those that the rehearsal has changed, and `folders` hold the small model."""
    known, lines = knowledge(), "\n".join(found.lines)
    ids = {finding.id for finding in found.findings if finding.severity == "error"}
    frames = [line for line in takewhile(lambda line: line not in found.lines, log) if 'File "' in line]
    if re.search(known.dummy_words, "\n".join([*frames[-1:], *found.lines])) or any(word in lines for word in flags):
        return "own"
    if ids & set(known.certain) or (generated and ids & set(known.certain_if_generated)):
        return "certain"
    if ids & set(known.own) or re.search(known.own_words, lines) or any(folder in lines for folder in folders):
        return "own"
    return "certain" if re.match(known.refusal, lines) else "unsure"

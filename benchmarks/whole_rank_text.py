"""Real text for whole_rank.py, as the real model's token ids. It comes from the files of the Python that runs this."""

import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

LIBRARY = Path(sysconfig.get_path("stdlib"))
CODE_FILES = ["argparse.py", "difflib.py", "shutil.py", "tarfile.py"]
# Each file with a name that its rewrite changes throughout.
REWRITES = {"queue.py": "timeout", "sched.py": "priority", "fnmatch.py": "pat", "netrc.py": "lexer"}
PROMPT_TOKENS, REPLY_TOKENS = 500, 500

Tokens = list[int]
Exchange = tuple[Tokens, Tokens]  # a prompt and its reply


class Texts:
    def __init__(self, tokenizer: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(tokenizer))
        self._unread = (path for path in sorted(LIBRARY.glob("*.py")) if path.name not in (*CODE_FILES, *REWRITES))

    def _ids(self, text: str) -> Tokens:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def exchanges(self, kind: str) -> list[Exchange]:
        """Four of prose, code or rewrite."""
        if kind == "rewrite":
            files = {name: (LIBRARY / name).read_text() for name in REWRITES}
            edited = (re.sub(rf"\b{REWRITES[name]}\b", "renamed_value", text) for name, text in files.items())
            pairs = zip(files.values(), edited, strict=True)
            return [(self._ids(before), self._ids(after)[: 3 * REPLY_TOKENS]) for before, after in pairs]
        if kind == "code":
            sources = [self._ids((LIBRARY / name).read_text())[3000:] for name in CODE_FILES]
        else:
            # Some topics repeat others, and what is indented is code.
            paragraphs = dict.fromkeys(each for text in topics.values() for each in text.split("\n\n"))
            prose = self._ids("\n\n".join(" ".join(each.split()) for each in paragraphs if re.match(r"\w.{60}", each)))
            sources = [prose[len(prose) * quarter // 4 :] for quarter in range(4)]
        return [_cut(ids) for ids in sources]

    def fresh_exchanges(self, count: int) -> list[Exchange]:
        return [_cut(self.unseen(PROMPT_TOKENS + REPLY_TOKENS)) for _ in range(count)]

    def unseen(self, tokens: int) -> Tokens:
        """Source files that no earlier call has returned, so that no cache has them."""
        ids: Tokens = []
        while len(ids) < tokens:
            ids += self._ids(next(self._unread).read_text())
        return ids[:tokens]


def _cut(ids: Tokens) -> Exchange:
    return ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:][:REPLY_TOKENS]

"""Replays the plugin's choice of drafts on the CPU, over the files of a Git history, and prices each step.

    python -m benchmarks.draft_replay TOKENIZER.json [--repository FOLDER] [--revision REV] [--json]

A rewrite has a file before a commit as its prompt and the file after it as its reply. Code and prose are new Python and
Markdown files. DSpark is scripted (see scripted_text.py), and the speeds are projections from a step's live and dead
rows. It needs the `tokenizers` package, and takes about 80 s.
"""

import argparse
import json
import random
import subprocess
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path

from benchmarks import scripted_text
from benchmarks.draft_policy import Policy, matches
from sparkgap_vllm.adapter.v41.drafts.options import WIDE_STEPS, DraftOptions

# For each GPU, in ms: a step of one live row among six, each further live row, and each row past six.
COSTS = {"gb10": (32.0, 3.2, 0.25), "h200": (6.4, 0.38, 0.08)}
LEVERS = {
    "off": {"confident_drafts": False, "copy_drafts": 0},
    "confident": {"copy_drafts": 0},
    "copy 15": {"copy_drafts": 15},
    "copy 31": {"copy_drafts": 31},
}
FILES, FILE_TOKENS, BLOCK = 80, range(300, 5000), 5

Text = tuple[list[int], list[int]]  # a prompt and its reply


def texts(repository: Path, revision: str, encode: Callable[[str], list[int]]) -> dict[str, list[Text]]:
    def git(*words: str) -> str:
        return subprocess.check_output(["git", "-C", repository, *words], text=True, errors="replace")

    log = git("log", "--raw", "--no-abbrev", "--no-renames", "--format=", revision, "--", "*.py", "*.md")
    changes, found = (
        [line.split(None, 5) for line in log.splitlines() if line],
        {"prose": [], "code": [], "rewrite": []},
    )
    random.Random(0).shuffle(changes)
    for _, _, before, after, status, path in changes:
        kind = {"M": "rewrite", "A": "code" if path.endswith(".py") else "prose"}.get(status)
        if kind and len(found[kind]) < FILES and len(reply := encode(git("cat-file", "-p", after))) in FILE_TOKENS:
            found[kind].append((encode(git("cat-file", "-p", before) if status == "M" else path), reply))
    return found


def replay(text: Text, acceptance: list[float], options: DraftOptions, seed: int) -> Counter[str]:
    prompt, reply = text
    drafted, confidences = (each.tolist() for each in scripted_text.drafter(reply, acceptance, seed))
    found, policy, counts = list(matches(prompt + reply, len(prompt))), Policy(options), Counter[str]()
    # The scheduler sets a step's width while the step before it still runs.
    lengths, replied = deque([0], maxlen=WIDE_STEPS + 1), 1
    while replied < len(reply):
        width = options.width_for(1, list(lengths)[:-1])
        drafts = policy.choose(prompt + reply[:replied], found[replied], drafted[replied], confidences[replied])
        lengths.append(len(drafts))
        right = [draft == token for draft, token in zip(drafts[:width], reply[replied:-1], strict=False)]
        tokens = 1 + [*right, False].index(False)
        counts.update(steps=1, tokens=tokens, live_drafts=len(drafts[:width]), wide_rows=width - BLOCK)
        replied += tokens
    return counts


def project(kind: str, files: list[Text], gpu: str, levers: dict[str, object]) -> dict[str, float]:
    step_ms, live_ms, wide_ms = COSTS[gpu]
    options = DraftOptions(block=BLOCK, draft_row_cost=live_ms / step_ms, **levers)
    replays = (replay(text, scripted_text.ACCEPTANCE[kind], options, seed) for seed, text in enumerate(files))
    counts = sum(replays, Counter())
    ms = step_ms * counts["steps"] + live_ms * counts["live_drafts"] + wide_ms * counts["wide_rows"]
    return {
        "tokens_a_step": round(counts["tokens"] / counts["steps"], 2),
        "live_rows": round(1 + counts["live_drafts"] / counts["steps"], 2),
        "projected_tok_s": round(1e3 * counts["tokens"] / ms, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer", type=Path, metavar="TOKENIZER.json", help="DeepSeek-V4.1's")
    parser.add_argument("--repository", type=Path, default=Path())
    parser.add_argument("--revision", default="HEAD")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(given.tokenizer))
    found = texts(given.repository, given.revision, lambda text: tokenizer.encode(text, add_special_tokens=False).ids)
    rows = [
        {"kind": kind, "files": len(files), "gpu": gpu, "levers": name} | project(kind, files, gpu, levers)
        for kind, files in found.items()
        if files
        for gpu in COSTS
        for name, levers in LEVERS.items()
    ]
    print(json.dumps(rows) if given.json else "\n".join("".join(f"{each:>16}" for each in row) for row in _table(rows)))


def _table(rows: list[dict[str, object]]) -> list[list[object]]:
    return [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []


if __name__ == "__main__":
    main()

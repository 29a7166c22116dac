"""Small tasks with one right answer, scored by comparing text. Nothing that the model writes is run."""

import json
import re
import tomllib
from importlib.resources import files
from typing import Literal

from pydantic import BaseModel, ConfigDict

from sparkgap.measure.results import TaskResult
from sparkgap.measure.verify.probe import Fault, Probe, Weak
from sparkgap.measure.verify.soundness import flaw, quoted

REPLY_TOKENS = 512
# A weak model now and then loops on a digit; a broken kernel does so again and again.
TOLERATED_GARBLED = 0.1
ACCURATE = 0.8
INSTRUCTIONS = {
    "final": "Work it out briefly, then end with a line of the form 'Answer: ...'.",
    "json": "Reply with only the JSON.",
    "exact": "Reply with only that.",
}
FENCE = re.compile(r"\A```\w*\n(.*?)\n?```\Z", re.DOTALL)
ANSWER_LABEL = re.compile(r"answer\W{0,3}:", re.IGNORECASE)


class Task(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    group: str
    scoring: Literal["final", "json", "exact"]
    answer: str
    ask: str = "What does this Python program print?"
    code: str = ""

    @property
    def prompt(self) -> str:
        listing = f"\n```python\n{self.code}```" if self.code else ""
        return f"{self.ask}{listing}\n{INSTRUCTIONS[self.scoring]}"

    def accepts(self, reply: str) -> bool:
        text = FENCE.sub(r"\1", reply.strip())
        if self.scoring == "json":
            return _canonical(text) == _canonical(self.answer)
        if self.scoring == "exact":
            return [line.rstrip() for line in text.splitlines()] == self.answer.splitlines()
        return _plain(_final_line(text)) == _plain(self.answer)


def _canonical(text: str) -> str | None:
    """Compared as text, because in Python true equals 1."""
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except (ValueError, RecursionError):
        return None


def _final_line(text: str) -> str:
    *before, after = ANSWER_LABEL.split(text)
    lines = [line for line in after.splitlines() if line.strip("*` ")] or [""]
    return lines[0] if before else lines[-1]


def _plain(answer: str) -> str:
    """Without the dress that models put on an answer: emphasis, LaTeX, quotes, thousands' commas, a full stop."""
    answer = re.sub(r"\\boxed\{(.*)\}", r"\1", answer)
    answer = re.sub(r"(?<=\d),(?=\d{3}\b)", "", answer)
    return re.sub(r"[\s*`$'\"]|\\[()]", "", answer).rstrip(".").lower()


def load_tasks() -> list[Task]:
    source = tomllib.loads(files(__package__).joinpath("tasks.toml").read_text(encoding="utf-8"))
    return [
        Task(name=f"{group}/{name}", group=group, scoring=table["scoring"], **task)
        for group, table in source.items()
        for name, task in table.items()
        if name != "scoring"
    ]


async def tasks(probe: Probe) -> str:
    results, listed = [], load_tasks()
    # One at a time, so that two runs of a sound server give the same replies and `compare` can list changes.
    for number, task in enumerate(listed, 1):
        probe.progress(f"task {number} of {len(listed)}")
        reply = await probe.ask(task.prompt, min(REPLY_TOKENS, probe.server.context // 4))
        right, cut_off = task.accepts(reply.text), reply.finish == "length"
        results.append(TaskResult(name=task.name, group=task.group, right=right, reply=reply.text, cut_off=cut_off))
    probe.tasks += results
    garbled = [result for result in results if flaw(result.reply) or not (result.reply.strip() or result.cut_off)]
    if len(garbled) > TOLERATED_GARBLED * len(results):
        raise Fault(f"{len(garbled)} of {len(results)} replies are garbled or empty, as {quoted(garbled[0].reply)}")
    solved = sum(result.right for result in results)
    score = f"{solved} of {len(results)} right; {sum(result.cut_off for result in results)} hit the token limit"
    if solved < ACCURATE * len(results):
        raise Weak(score)
    return score

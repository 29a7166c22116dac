"""A stand-in for a model: it knows what `verify` asks, and says something endless to anything else."""

import base64
import json
import re
import zlib
from dataclasses import dataclass, field

from sparkgap.measure.verify.images import COLOURS
from sparkgap.measure.verify.soundness import KNOWN
from sparkgap.measure.verify.tasks import load_tasks

SOLUTIONS = {task.prompt: f"Answer: {task.answer}" if task.scoring == "final" else task.answer for task in load_tasks()}
ENDLESS = "Far away the tall grey tower kept its lamp burning while ships went past in rain and fog. " * 500


@dataclass
class Prompt:
    """A request as a chat template would lay it out, whichever API carried it."""

    turns: list[tuple[str, str]]
    tools: list[str] = field(default_factory=list)
    tool_choice: str = "auto"  # or none, required, or a tool's name
    image: str = ""

    @property
    def text(self) -> str:
        return " ".join(self.tools) + "".join(f"[{role}] {words}\n" for role, words in self.turns)


def colour_of(url: str) -> str:
    png = base64.b64decode(url.partition(",")[2])
    rows = zlib.decompressobj().decompress(png[png.index(b"IDAT") + 4 :])
    return next(name for name, rgb in COLOURS.items() if bytes(rgb) == rows[1:4])


def calls(prompt: Prompt, weak: bool) -> list[tuple[str, str]]:
    role, words = prompt.turns[-1]
    forced = prompt.tool_choice not in ("auto", "none")
    wanted = prompt.tool_choice == "auto" and role == "user" and "What is the weather" in words and not weak
    if not prompt.tools or not (forced or wanted):
        return []
    name = prompt.tool_choice if prompt.tool_choice in prompt.tools else "get_weather"
    return [(name, json.dumps({"city": city})) for city in ("Oslo", "Lima") if city in words]


def answer(prompt: Prompt, weak: bool) -> str:
    role, words = prompt.turns[-1]
    if prompt.image:
        return prompt.image
    if words in KNOWN and not (weak and "2 + 2" in words):
        return f"It is {KNOWN[words]}."
    if words.startswith("Repeat this sentence"):
        return words.split('"')[1]
    if words.startswith("Say hello"):
        return "Hello."
    if words.startswith("A pen and a pad"):
        return "The pen costs 4 coins."
    if words in KNOWN or (weak and (words in SOLUTIONS or role == "tool" or "\n" in words)):
        return "I am not sure about that."
    if role == "tool":
        return words
    if pet := re.search(r"What is the keeper's (\w+) called", words):
        return re.findall(rf"keeper's {pet[1]} is called (\w+)", words)[0]
    return SOLUTIONS.get(words) or ", ".join(re.findall(r"door is (\d+)", words)) or ENDLESS

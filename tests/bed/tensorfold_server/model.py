"""The prompt, and a scripted model that sees only its text.

The model obeys lines of the form `Call TOOL with {JSON}`, one a turn. It quotes the last text between « and »: in its
answer, in its thinking, and for `$QUOTE` in a call. Asked about Oslo it calls the first tool, and else it says "word".
"""

# ruff: noqa: RUF001 - the full-width bar is part of the tokens
import json
import re
from dataclasses import dataclass, field

from .requests import require

IMAGE = "<｜deepseek_image｜>"
CONTROL_TOKENS = [
    *("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜System｜>", "<｜User｜>", "<｜Assistant｜>", IMAGE),
    *("<｜latest_reminder｜>", "｜DSML｜", "<think>", "</think>", "<dsml:", "</dsml:", "<|EOT|>", "<｜/table>｜"),
    *(f"<｜place▁holder▁no▁{number}｜>" for number in (1, 10, 11, 799)),
]
CONTROL = re.compile("|".join(map(re.escape, CONTROL_TOKENS)))
ORDER = re.compile(r"^Call (\S+) with (\{.*\})$", re.MULTILINE)
QUOTE = re.compile("«([^«»]*)»")
ROLES = {"system": "<｜System｜>", "developer": "<｜System｜>", "user": "<｜User｜>", "tool": "<｜User｜><tool_result>"}


class Prompt:
    def __init__(self, chat):
        switches = chat.get("chat_template_kwargs") or {}
        self.thinks = switches.get("enable_thinking", chat.get("reasoning_effort") != "none")
        self.tools = [] if chat.get("tool_choice") == "none" else [tool["function"] for tool in chat.get("tools") or []]
        self.text, self.images, self.calls = "<｜begin▁of▁sentence｜>", 0, 0
        self.forged = []  # the control tokens that came from the request's texts
        for tool in self.tools:
            self._add(json.dumps(tool, ensure_ascii=False) + "\n")
        for message in chat["messages"]:
            self._add_turn(message)
        require(not (self.images and IMAGE in self.forged), "the prompt has more image tokens than images")
        self.tokens = count_tokens(self.text)

    def _add(self, text):
        self.forged += CONTROL.findall(text)
        self.text += text

    def _add_turn(self, message):
        self.text += ROLES.get(message["role"], "<｜Assistant｜>")
        if message["role"] == "assistant" and self.thinks and self.tools:
            self._add(message.get("reasoning_content") or "")
            self.text += "</think>"
        if isinstance(content := message.get("content") or "", list):
            images = sum(part["type"] == "image_url" for part in content)
            self.text, self.images = self.text + IMAGE * images, self.images + images
            content = "".join(part.get("text", "") for part in content)
        self._add(content)
        for call in message.get("tool_calls") or []:
            self.text, self.calls = self.text + "\n\n<｜DSML｜ invoke ", self.calls + 1
            self._add(f"{call['function']['name']} {_parsed(call['function']['arguments'])}")
        self.text += "\n"


def _parsed(arguments):
    try:
        return json.dumps(json.loads(arguments), ensure_ascii=False)
    except ValueError:
        return arguments


def count_tokens(text):
    """One for a control token, and one for every three other characters."""
    texts = CONTROL.split(text)
    return len(texts) - 1 + sum(-(-len(each) // 3) for each in texts)


@dataclass
class Answer:
    thought: str
    text: str  # with the two newlines that come before a call
    calls: list = field(default_factory=list)  # of (name, arguments)


def answer(prompt, chat):
    quotes, orders = QUOTE.findall(prompt.text), list(dict.fromkeys(ORDER.findall(prompt.text)))
    quote, choice = quotes[-1] if quotes else None, chat.get("tool_choice")
    forced = choice == "required" or isinstance(choice, dict)
    thought = ("<" * forced + ("Let me see." if quote is None else quote)) * prompt.thinks
    if prompt.tools and prompt.calls < len(orders):
        name, arguments = orders[prompt.calls]
        require(any(tool["name"] == name for tool in prompt.tools), f"the stand-in's model was offered no tool {name}")
        arguments = json.loads(arguments.replace("$QUOTE", json.dumps(quote or "")[1:-1]))
        return Answer(thought, f"I will use {name}.\n\n", [(name, arguments)])
    if orders:
        return Answer(thought, f"Done after {prompt.calls} calls and {prompt.images} images.")
    if prompt.tools and (
        forced or (not prompt.calls and (quotes or "Oslo" in prompt.text.rpartition("<｜User｜>")[2]))
    ):
        name = choice["function"]["name"] if isinstance(choice, dict) else prompt.tools[0]["name"]
        text, arguments = ("I will look.", {"city": "Oslo"}) if quote is None else (quote, {quote: [quote]})
        return Answer(thought, "" if forced else f"{text}\n\n", [(name, arguments)])
    return Answer(thought, "word" if quote is None else quote)

"""What no working model does, however weak it is."""

import re

# DeepSeek's special tokens are fenced with the full-width bar, most other families' with the plain one.
MARKUP = re.compile(r"<\uff5c|\uff5c>|DSML|<\|[\w-]+\|>|</?think>|</?tool_calls?>|\[TOOL_CALLS\]|<function=")
# Weak models repeat phrases; NaN in the logits repeats one token.
ONE_TOKEN_LOOP = re.compile(r"(\s?\S{1,16}?)\1{7,}\s?\S{0,16}")
FIRST_NON_LATIN = "\u0370"

# A model of 135 million parameters knows most of these, so missing all is not the model's doing.
KNOWN = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is 2 + 2? Answer with a number.": "4",
}
KNOWN_GROUP = "known answers"


def flaw(text: str) -> str:
    """What is wrong with a reply to an English prompt; empty if it could be a sound model's."""
    text = text.strip()
    if markup := MARKUP.search(text):
        return f"leaked markup {markup.group()}"
    if text.rstrip("\ufffd").count("\ufffd") > 1:
        return "broken characters"
    if ONE_TOKEN_LOOP.fullmatch(text[len(text) // 4 :][-400:]):
        return "one token repeated"
    letters = [char for char in text if char.isalpha()]
    if sum(char >= FIRST_NON_LATIN for char in letters) > max(1, len(letters) // 10):
        return "text in other scripts"
    return ""


def quoted(text: str) -> str:
    text = " ".join(text.split())
    return f'"{text[:60]}{"..." * (len(text) > 60)}"'


def mentions(text: str, word: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE))

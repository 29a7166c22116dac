"""A tokenizer of single bytes and fillers, so that a generated model needs no download."""

from typing import Any

BEGIN, END, PAD = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"  # noqa: RUF001
IMAGE = "<｜deepseek_image｜>"  # noqa: RUF001
ROLES = ["<｜User｜>", "<｜Assistant｜>", "<｜System｜>", "<think>", "</think>"]  # noqa: RUF001
# Engram folds capitals into small letters, and tab, line feed and carriage return into the space.
FOLDED_TOKENS = 26 + 3


def image_token_id(vocab_size: int) -> int:
    return vocab_size - 16


def files(vocab_size: int) -> dict[str, Any]:
    tokens = [BEGIN, END, PAD, *ROLES, *_byte_tokens()]
    tokens += [f"[{number}]" for number in range(len(tokens), vocab_size)]
    tokens[image_token_id(vocab_size)] = IMAGE
    ids = {token: number for number, token in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    marks = [BEGIN, END, PAD, *ROLES, IMAGE]
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": ids[mark], "content": mark, "special": "think" not in mark, **flags} for mark in marks
            ],
            "pre_tokenizer": bytewise,
            "decoder": bytewise,
            "model": {"type": "BPE", "vocab": ids, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": BEGIN,
            "eos_token": END,
            "pad_token": PAD,
        },
    }


def _byte_tokens() -> list[str]:
    """Byte-level BPE spells a byte as itself if it is printable, and numbers the others on from 256."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]

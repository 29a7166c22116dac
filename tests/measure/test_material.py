"""The tasks, the filler text, and the test for garbled replies."""

import zlib
from collections import Counter

import pytest

from sparkgap.measure.filler import filler, planted
from sparkgap.measure.verify.soundness import flaw
from sparkgap.measure.verify.tasks import load_tasks

TASKS = {task.name: task for task in load_tasks()}


def test_each_task_takes_its_own_answer_and_no_near_miss():
    assert len(TASKS) == 75
    for task in TASKS.values():
        assert task.accepts(task.answer), task.name
        assert not any(map(task.accepts, ["", f"1{task.answer}", f"not {task.answer}"])), task.name


def test_each_program_prints_its_label(capsys):
    for task in (task for task in TASKS.values() if task.code):
        exec(task.code, {})
        assert capsys.readouterr().out.strip() == task.answer, task.name


@pytest.mark.parametrize(
    ("name", "reply", "right"),
    [
        ("maths/product", "347 x 28 is big.\n**Answer:** 9,716.", True),
        ("maths/product", "Answer: 12\nNo, wait.\nFinal answer: $\\boxed{9716}$\nHope that helps!", True),
        ("maths/product", "It could be 9716.\nAnswer: 9726", False),
        ("code/floor-division", "Answer: 1", False),
        ("json/person", '```json\n{"age": 41, "name": "Noor"}\n```', True),
        ("json/literals", '{"ok": 1, "error": null, "tags": []}', False),
        ("format/lines", "apple  \r\nmango\r\npear\r\n", True),
        ("format/capitals", "Quiet Harbour", False),
    ],
)
def test_scoring_sees_through_dress_but_not_through_errors(name, reply, right):
    assert TASKS[name].accepts(reply) is right


@pytest.mark.parametrize(
    "text", ["!" * 24, "Sure" + " the" * 23, "<\uff5cDSML\uff5ctool_calls>", "a\ufffd\ufffd b", "The 的 answer 是 это"]
)
def test_garbage_is_a_flaw(text):
    assert flaw(text)


@pytest.mark.parametrize(
    "text", ["4", "I am sure. " * 20, "1000000000 is a lot", "Zoë paid 5 €", "2π r", "a < b | c > d", "cut \ufffd"]
)
def test_a_weak_or_unusual_reply_is_no_flaw(text):
    assert not flaw(text)


def test_filler_is_varied_and_repeatable():
    text = filler(200_000, seed=1)
    words = text.split()
    assert len(text) == 200_000
    assert text == filler(200_000, seed=1)
    assert len(Counter(words)) > 2500
    assert len(set(zip(words, words[1:], words[2:], words[3:], strict=False))) > 0.8 * len(words)
    assert len(zlib.compress(text.encode())) > len(text) / 4


def test_needles_land_at_their_depths():
    text = planted(filler(50_000, seed=2), {0.9: "LAST.", 0.1: "FIRST."})
    assert [text.index(word) / len(text) for word in ("\nFIRST.\n", "\nLAST.\n")] == pytest.approx([0.1, 0.9], abs=0.01)

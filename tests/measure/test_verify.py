"""Every check against the stand-in server: sound, with each fault planted, short of features, and with a weak model."""

import pytest

from sparkgap.core.errors import UsageError
from sparkgap.measure.target import NodeMemory, ServerInfo
from sparkgap.measure.verify.catalog import FEATURES, NAMES, select
from sparkgap.measure.verify.smoke import smoke_problem
from tests.measure.scripted import Script, ScriptedServer
from tests.measure.simulation import served, verified

PLANTED = [
    ("answers", "nan", "one token repeated"),
    ("answers", "wrong", "0 of 3 right"),
    ("answers-streamed", "stream-ends-early", "no finish reason"),
    ("usage", "no-usage", "no token counts"),
    ("usage", "cut-says-stop", "finish reason 'stop'"),
    ("stop", "ignores-stop", "to stop at"),
    ("stop", "keeps-stop", "to stop at"),
    ("thinking-off", "always-thinks", "although it was turned off"),
    ("thinking-on", "think-tags-leak", "leaked markup <think>"),
    ("thinking-on", "stream-loses-thinking", "streamed: the thinking is missing"),
    ("json-schema", "ignores-schema", "accepted and ignored"),
    ("tools-auto", "markup", "leaked markup"),
    ("tools-auto", "call-says-stop", "agents will not run it"),
    ("tools-streamed", "markup-streamed", "leaked markup"),
    ("tools-required", "ignores-tool-choice", "and text came"),
    ("tools-named", "ignores-tool-choice", "get_weather was called"),
    ("tools-none", "ignores-tool-choice", "although tool_choice is 'none'"),
    ("tools-parallel", "stream-loses-a-call", "1 of the 2 calls"),
    ("tools-second-turn", "refuses-tool-results", "HTTP 400: Unterminated string"),
    ("tools-second-turn", "drops-tool-results", "never reaches the model"),
    ("tools-prose", "loses-prose", "the prose is lost"),
    ("tools-prose", "streams-the-gap", "misses the cache"),
    ("tools-cut-off", "cut-call-is-whole", "ends with 'tool_calls'"),
    ("tools-long-context", "markup-long", "leaked markup"),
    ("images", "blind", "accepted but not seen"),
    ("anthropic", "anthropic-loses-the-question", "where the OpenAI route answers Paris"),
    ("anthropic-tools", "markup-streamed", "leaked markup"),
    ("concurrency", "nan-in-batch", "3 at once: one token repeated"),
    ("concurrency", "wrong-in-batch", "right replies went wrong"),
    ("concurrency", "crossed-streams", "another request's words"),
    ("prefix-reuse", "nan-when-warm", "after a cache hit: one token repeated"),
    ("prefix-reuse", "wrong-when-warm", "without one it is right"),
    ("prefix-reuse-image", "images-uncached", "not cached"),
    ("prefix-reuse-image", "cache-ignores-images", "does not tell images apart"),
    ("agent-openai", "openai-hoists-system-notes", "reads the whole history again"),
    ("agent-anthropic", "anthropic-hoists-system-notes", "reads the whole history again"),
    ("tasks", "nan-on-code", "18 of 75 replies are garbled"),
    ("needles", "truncates-prompts", "silently cut"),
    ("needles", "nan-when-long", "at 4K: one token repeated"),
    ("stall", "prefill-blocks", "longest gap 8"),
    ("cancel", "ignores-cancel", "2 cancelled requests still run"),
]
# Faults of TensorFold's published image, which tests/gateway/test_repairs.py has `verify` find.
IN_THE_IMAGE = {"thinking-history", "control-tokens", "context-error", "top-k", "tools-forced-thinking", "claude-code"}
LACKING = [
    ("tools", "tools-required", "tools"),
    ("tools-in-template", "tools-auto", "tools"),
    ("response_format", "json-schema", "json_schema"),
    ("images", "images", "images"),
    ("anthropic", "anthropic", "anthropic"),
    ("responses", "codex", "responses"),
    ("thinking", "thinking-on", "thinking"),
    ("chat_template_kwargs", "thinking-on", "thinking"),
    ("prefix-cache", "prefix-reuse", "prefix_cache"),
    ("prefix-cache", "agent-openai", "prefix_cache"),
]


def outcome(script, name, **target):
    return next(check for check in verified(script, name, **target).checks if check.name == name)


def test_a_sound_server_passes_every_check_with_every_feature_promised():
    run = verified(Script(), deployment=ServerInfo(features=FEATURES))
    assert [(check.name, check.result) for check in run.checks] == [(name, "pass") for name in NAMES]


def test_every_check_has_a_planted_fault():
    assert {name for name, _, _ in PLANTED} | {*IN_THE_IMAGE, "codex", "thinking-efforts"} == set(NAMES)


def test_a_call_that_loses_its_namespace_fails():
    assert "lacks its namespace" in outcome(Script(lacks={"namespaces"}), "codex").detail


def test_a_refused_effort_fails_only_if_the_recipe_lists_it():
    script, recipe = Script(lacks={"effort-medium"}), ServerInfo(reasoning_efforts=("low", "medium"))
    unlisted, listed = outcome(script, "thinking-efforts"), outcome(script, "thinking-efforts", deployment=recipe)
    assert (unlisted.result, unlisted.detail) == ("pass", "accepted: minimal, low, high, xhigh, max; refused: medium")
    assert (listed.result, listed.cause) == ("fail", "server")
    assert "the recipe lists medium" in listed.detail


@pytest.mark.parametrize(("name", "fault", "words"), PLANTED)
def test_a_planted_fault_fails_its_check(name, fault, words):
    check = outcome(Script(faults={fault}), name)
    assert (check.result, check.cause) == ("fail", "server")
    assert words in check.detail


@pytest.mark.parametrize(("lack", "name", "feature"), LACKING)
def test_a_missing_feature_is_skipped_unless_the_recipe_promises_it(lack, name, feature):
    plain = outcome(Script(lacks={lack}), name)
    promised = outcome(Script(lacks={lack}), name, deployment=ServerInfo(features=frozenset({feature, "tools"})))
    assert (plain.result, plain.cause) == ("skip", "absent")
    assert (promised.result, promised.cause) == ("fail", "absent")
    assert f"promises {feature}" in promised.detail


def test_a_weak_model_is_not_a_fault_of_the_server():
    run = verified(Script(weak=True))
    assert not run.failures
    assert {"tools-auto", "tools-parallel", "tasks", "needles"} <= {c.name for c in run.checks if c.cause == "model"}


@pytest.mark.parametrize("name", ["answers", "tasks", "needles", "tools-streamed"])
def test_a_weak_model_fails_a_recipe_that_promises_better(name):
    check = outcome(Script(weak=True), name, deployment=ServerInfo(features=FEATURES))
    assert (check.result, check.cause) == ("fail", "model")


def test_a_declared_limit_is_reported_as_known_and_noticed_when_gone():
    recipe = ServerInfo(known_limits={"stall": "prefill runs to its end"})
    known = outcome(Script(faults={"prefill-blocks"}), "stall", deployment=recipe)
    assert (known.result, known.cause) == ("skip", "known")
    assert "prefill runs to its end" in known.detail
    assert "no longer shows" in outcome(Script(), "stall", deployment=recipe).detail


def test_a_server_that_hangs_fails_without_each_check_waiting_for_it():
    run = verified(Script(faults={"hangs"}), quick=True)
    assert [check.result for check in run.checks[:3]] == ["pass", "fail", "fail"]
    assert "no answer after" in run.checks[1].detail
    assert {check.cause for check in run.checks[3:]} == {"untested"}


def test_a_model_that_always_thinks_gets_room_to_answer():
    server = ScriptedServer(Script(faults={"always-thinks"}))
    assert outcome(server, "answers").result == "pass"
    assert server.requests[-1]["max_tokens"] > 1000


@pytest.mark.parametrize(("faults", "result"), [(set(), "pass"), ({"ignores-cancel"}, "fail")])
def test_cancel_is_judged_by_the_queue_where_there_are_no_metrics(faults, result):
    assert outcome(Script(lacks={"metrics"}, faults=faults, step_s=0.4, slots=4), "cancel").result == result


@pytest.mark.parametrize(("lacks", "result"), [(set(), "pass"), ({"prefix-cache"}, "skip")])
def test_reuse_is_judged_by_time_where_the_server_does_not_count_it(lacks, result):
    check = outcome(Script(lacks={"cached-count", *lacks}), "prefix-reuse")
    assert check.result == result
    assert "first token in" in check.detail


def test_a_template_that_refuses_system_notes_is_tested_without_them():
    check = outcome(Script(lacks={"system-notes"}), "agent-openai")
    assert check.result == "pass"
    assert "refused" in check.detail


def test_quick_has_the_streamed_call_and_concurrency_and_sends_nothing_long():
    server = ScriptedServer(Script())
    run = verified(server, quick=True)
    assert {"tools-streamed", "concurrency"} <= {check.name for check in run.checks}
    assert server.longest_prompt_tokens < 100
    assert server.counts["generation_tokens_total"] < 1000


def growing_memory(server):
    def read():
        low = 8 - server.longest_prompt_tokens / 8192
        return [NodeMemory("head", 8, low, floor_gib=2.5), NodeMemory("worker", 9, 1, floor_gib=0.5)]

    return read


def test_needles_stop_before_the_floor_and_report_each_low_water_mark():
    server = ScriptedServer(Script(context=2**17))
    run = verified(server, "needles", deployment=ServerInfo(read_memory=growing_memory(server)))
    assert [round(rung.tokens / 1024) for rung in run.needles] == [1, 4, 16]
    assert "stopped before 64K" in run.checks[0].detail
    # The worker's mark dates from its boot, so it says nothing about this prompt.
    assert run.needles[-1].low_water_gib == {"head": pytest.approx(6, abs=0.05), "worker": 9}
    assert all(rung.found == {"10%": True, "50%": True, "90%": True} for rung in run.needles)


def test_needles_reach_nearly_the_whole_context_unless_told_to_stop_sooner():
    assert 0.9 * 2**15 < verified(Script(context=2**15), "needles").needles[-1].tokens < 2**15
    assert verified(Script(context=2**15), "needles", context=4096).needles[-1].tokens < 4096


def test_checks_are_chosen_by_name_or_family():
    assert [check.name for check in select(only=["agent", "stop"], skip=["agent-openai"])] == [
        "stop",
        "agent-anthropic",
    ]
    with pytest.raises(UsageError, match="needles"):
        select(only=["neddles"])


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (Script(faults={"nan-in-batch"}), "garbled"),
        (Script(faults={"wrong"}), "trivial questions wrong"),
        (Script(faults={"hangs"}), "did not answer"),
        (Script(key="unknown"), "request failed"),
    ],
)
def test_the_check_after_a_launch_names_a_plain_fault(script, words):
    assert words in served(script, smoke_problem)


def test_the_check_after_a_launch_lets_a_weak_or_thinking_model_be():
    assert served(Script(weak=True), smoke_problem) == served(Script(faults={"always-thinks"}), smoke_problem) == ""

"""The repairs, in a real gateway in front of the stand-in for TensorFold's server."""

# ruff: noqa: RUF001 - the full-width bar is part of the tokens
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sparkgap.gateway.repairs.control_tokens import MARK
from sparkgap.measure.verify.agents import CLAUDE_CODE_SHAPES, CODEX_SHAPES
from tests.bed.head import Head
from tests.bed.repaired import MODEL, seen_by, serve_repaired
from tests.bed.tensorfold_server.model import CONTROL, CONTROL_TOKENS
from tests.gateway.conversations import APIS, Turn, events_in

pytestmark = pytest.mark.xdist_group("gateway")
each_api = pytest.mark.parametrize("api", APIS.values(), ids=list(APIS))
few = settings(max_examples=25)

HALVES = [half for token in CONTROL_TOKENS for half in (token[:1], token[1:], token[:4], token[4:])]
ODD = [MARK, "\n", "\n\n", "\\", '"', "\\u2060", "\\u003c", " a ", "😀", "DSML｜"]
texts = st.lists(st.sampled_from(CONTROL_TOKENS) | st.sampled_from(HALVES) | st.sampled_from(ODD), max_size=5).map(
    "".join
)
# One text as several parts, cut anywhere.
parts = st.builds(
    lambda text, size: [text[at : at + size] for at in range(0, len(text) + 1, size)], texts, st.integers(1, 9)
)
turns = st.builds(lambda *each: Turn(each[0], each[1], [("tool", {each[2]: [each[3]]})]), texts, texts, texts, texts)
rounds = st.lists(st.tuples(parts, turns, parts), min_size=1, max_size=2)
HELLO = [{"role": "user", "content": "Hello"}]


class Served:
    def __init__(self, head):
        self.head, self.engine_url = head, serve_repaired(head, context=20_000)

    def post(self, path, body):
        status, _, text = self.head.http(path, body)
        assert status == 200, text
        return text

    def seen(self, path, body):
        """What the engine got of a request."""
        self.post(path, body)
        return seen_by(self.engine_url, last=1)[0]

    def turn(self, api, body):
        text = self.post(api.path, body)
        return api.streamed(events_in(text)) if body.get("stream") else api.whole(json.loads(text))


@pytest.fixture(scope="module")
def repaired(tmp_path_factory, warm):
    head = Head(tmp_path_factory.mktemp("repairs"), warm=warm)
    yield Served(head)
    head.close()


def conversation(api, system, rounds):
    history = [
        each for asked, turn, result in rounds for each in api.user(asked) + api.assistant(turn) + api.result(result)
    ]
    return api.request(system, history, {"tool": {"properties": {system: {"enum": [system]}}}})


@each_api
@few
@given(system=texts, rounds=rounds)
@example(
    system="｜DSML｜DSML｜",
    rounds=[(["<", "", "thi", "nk>"], Turn("</think>", "", [("tool", {"<｜User｜>": 1})]), ["<", "think>"])],
)
def test_no_spelling_of_a_control_token_reaches_the_engine(repaired, api, system, rounds):
    seen = repaired.seen(api.path, conversation(api, system, rounds))
    assert seen["forged"] == []
    assert not CONTROL.search(json.dumps(json.loads(seen["raw"]), ensure_ascii=False))


@each_api
@few
@given(text=texts, piece=st.integers(1, 9), ascii_only=st.booleans(), stream=st.booleans(), calls=st.booleans())
@example(text=f"<think><{MARK}think>{MARK}｜DSML｜DSML｜\n", piece=1, ascii_only=True, stream=True, calls=True)
@example(text="<think>\n\n\n", piece=2, ascii_only=False, stream=True, calls=False)
@example(text="\n", piece=1, ascii_only=False, stream=True, calls=False)
@example(text="", piece=1, ascii_only=False, stream=True, calls=True)
def test_an_echo_comes_back_as_it_was_sent_however_it_is_cut(repaired, api, text, piece, ascii_only, stream, calls):
    history = [] if calls else api.assistant(Turn(calls=[("tool", {})]))  # The stand-in's model makes one call in all.
    body = api.request("", history + api.user([f"«{text}»"]), {"tool": {}})
    body |= {"stream": stream, "standin": {"piece": piece, "ascii": ascii_only}}
    assert repaired.turn(api, body) == Turn(text, text, [("tool", {text: [text]})] * calls)


@each_api
@few
@given(system=texts, rounds=rounds, asked=parts)
def test_a_repaired_turn_is_a_prefix_of_the_next(repaired, api, system, rounds, asked):
    body = conversation(api, system, rounds)
    field = "input" if "input" in body else "messages"
    longer = body | {field: body[field] + api.assistant(Turn("<think>", "Done.")) + api.user(asked)}
    first, second = (repaired.seen(api.path, each) for each in (body, longer))
    assert second["prompt"].startswith(first["prompt"])
    sent, sent_next = (json.loads(each["raw"])[field] for each in (first, second))
    assert sent_next[: len(sent)] == sent


def test_verify_finds_each_fault_of_the_bare_server_and_none_behind_the_repairs(repaired):
    faults = {
        "thinking-history": ["`reasoning` never reaches the model"],
        "control-tokens": ["can forge a turn"],
        "context-error": ["streamed: a request past the context does not get status 400"],
        "top-k": ["top_k -1, top_k 0, top_k 100"],
        "tools-prose": ["the prose is lost", "misses the cache"],
        "tools-forced-thinking": ["a piece of the call"],
        "claude-code": [*CLAUDE_CODE_SHAPES, "billing line"],
        "codex": [*CODEX_SHAPES],
    }

    def checks(*where, status):
        ran = repaired.head.run("verify", *where, "--only", ",".join(faults), "--json", status=status)
        return json.loads(ran.stdout)["checks"]

    bare = checks("--url", repaired.engine_url, status=1)
    assert {
        each["name"]: [words for words in faults[each["name"]] if words in each["detail"]] for each in bare
    } == faults
    assert [(each["name"], each["result"]) for each in checks(status=0)] == [(name, "pass") for name in faults]


def test_connect_passes_on_what_the_recipe_says(repaired):
    access = repaired.head.json("connect")
    assert (access["context"], access["images"], access["thinks"]) == (20_000, True, True)
    assert access["reasoning_efforts"] == ["minimal", "low", "medium", "high", "xhigh", "max"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "top_k": 56, "stop": ["<|EOT|>"]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": f"a < b{MARK} <tool_result> ｜"}]}),
        (
            "/v1/responses",
            {"input": "Hello", "include": [], "tools": [{"type": "function", "name": "a"}], "stream": True},
        ),
        ("/v1/messages", {"messages": [*HELLO, {"role": "system", "content": "Note"}], "max_tokens": 9, "system": "a"}),
        ("/tokenize", {"prompt": "<｜User｜>"}),
    ],
)
def test_a_request_that_needs_no_repair_arrives_byte_for_byte(repaired, path, fields):
    sent = json.dumps({"model": MODEL, **fields}, indent=3)
    assert repaired.seen(path, sent.encode())["raw"] == sent


@pytest.mark.parametrize("path", ["/tokenize", "/v1/messages/count_tokens"])
def test_a_count_is_of_the_repaired_prompt(repaired, path):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "<｜User｜>"}]}
    assert f"<{MARK}｜User｜>" in repaired.seen(path, body)["prompt"]


@each_api
@pytest.mark.parametrize(("stream", "tools"), [(True, {}), (True, {"tool": {}}), (False, {}), (False, {"tool": {}})])
def test_an_over_long_prompt_gets_400_in_the_words_that_agents_know(repaired, api, stream, tools):
    status, _, text = repaired.head.http(
        api.path, api.request("", api.user(["a" * 61_000]), tools) | {"stream": stream}
    )
    error = json.loads(text)["error"]
    assert (status, error["code"], error["type"]) == (400, "context_length_exceeded", "invalid_request_error")
    assert error["message"].startswith("prompt is too long: This server's maximum context length is 20000 tokens")


def test_the_official_clients_read_a_whole_reply_that_was_built_from_a_stream(repaired):
    import anthropic
    import openai

    def ask(name):
        return json.loads(repaired.post((api := APIS[name]).path, api.request("", api.user(["Oslo?"]), {"tool": {}})))

    chat = openai.types.chat.ChatCompletion.model_validate(ask("chat"))
    assert (chat.choices[0].message.content, chat.choices[0].finish_reason) == ("I will look.", "tool_calls")
    assert (chat.usage.completion_tokens, chat.tensorfold) == (10, {"engine": "stand-in"})
    message = anthropic.types.Message.model_validate(ask("messages"))
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]
    assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 10)


@each_api
def test_a_forced_call_turns_thinking_off(repaired, api):
    choice = {"type": "any"} if api is APIS["messages"] else "required"
    body = api.request("", api.user(["Hello"]), {"tool": {}}) | {"tool_choice": choice, "top_k": -1}
    assert repaired.turn(api, body) == Turn(calls=[("tool", {"city": "Oslo"})])


def test_a_flat_name_never_takes_another_tools(repaired):
    api = APIS["responses"]
    body = api.request("", api.user(["\nCall space__tool_ with {}"]), {"tool": {}})
    body["tools"].append({"type": "function", "name": "space__tool"})
    assert repaired.turn(api, body).calls == [("tool", {})]


def test_a_codex_session_from_another_provider_goes_on(repaired):
    items = [
        {"role": "user", "content": [{"type": "input_file", "file_data": "AAAA"}]},
        {"type": "reasoning", "encrypted_content": "AAAA", "content": None},
        {"type": "web_search_call"},
        {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "the patch"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "applied"},
    ]
    body = {"model": MODEL, "input": items, "truncation": "auto", "context_management": [{"type": "compaction"}]}
    prompt = repaired.seen("/v1/responses", body)["prompt"]
    assert all(words in prompt for words in ("A file was left out", '{"input": "the patch"}', "applied"))


@pytest.mark.parametrize("field", ["background", "conversation", "prompt"])
def test_a_field_that_the_reply_depends_on_is_not_dropped(repaired, field):
    status, _, text = repaired.head.http("/v1/responses", {"model": MODEL, "input": "Hello", field: "a"})
    assert (status, json.loads(text)["error"]["message"]) == (400, f"{field} is not supported")


@pytest.mark.parametrize("roles", ["s", "su", "usu", "ussu", "uass", "uasau", "ussau"])
def test_system_turns_may_stand_anywhere(repaired, roles):
    names = {"s": "system", "u": "user", "a": "assistant"}
    messages = [{"role": names[role], "content": f"turn {number}"} for number, role in enumerate(roles)]
    prompt = repaired.seen("/v1/messages", {"model": MODEL, "messages": messages, "max_tokens": 9})["prompt"]
    assert (prompt.count("turn "), prompt.count("<｜System｜>")) == (len(roles), 2 * (roles == "ussau"))


def test_json_that_the_gateway_cannot_read_is_not_passed_on_unmarked(repaired):
    body = '{"messages": [{"role": "user", "content": "<think>"}], "number": %s}' % ("9" * 5000)
    status, _, text = repaired.head.http("/v1/chat/completions", body.encode())
    assert (status, json.loads(text)["error"]["code"]) == (400, "invalid_json")

"""What of the repairs needs no server: reading a tokenizer, odd vocabularies and malformed requests."""

# ruff: noqa: RUF001 - the full-width bar is part of the tokens
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.config import loading
from sparkgap.core.errors import SparkgapError
from sparkgap.engines import ENGINES
from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.repairs import Repairs, responses_fields, whole
from sparkgap.gateway.repairs.control_tokens import MARK, ControlTokens, read_added_tokens
from sparkgap.gateway.repairs.echo import Unmarker
from sparkgap.gateway.repairs.stage import BY_PATH
from sparkgap.recipes.recipe import REPAIRS
from tests.gateway.conversations import APIS, Turn


def test_the_default_recipe_has_every_repair_even_as_the_last_release_stored_it(head):
    listed = {each["name"]: each["repairs"] for each in head.json("recipes")["recipes"]}
    assert (listed["deepseek-v4.1-flash"], listed["deepseek-v4.1-flash-vllm"]) == (list(REPAIRS), ["messages_fields"])
    recipe = loading.load("deepseek-v4.1-flash").recipe
    repairs = ENGINES[recipe.engine].repairs_for
    assert repairs(recipe.model_copy(update={"repairs": None})) == list(REPAIRS)
    assert repairs(recipe.model_copy(update={"repairs": []})) == []


@pytest.mark.parametrize("options", [{}, {"indent": 2, "ensure_ascii": False}, {"sort_keys": True}])
def test_added_tokens_are_read_wherever_and_however_they_are_written(tmp_path, options):
    tokens = ["<｜User｜>", '"]', "[INST]", "\\", "}]"]
    vocabulary = {"added_tokens": 1, '"added_tokens": [': 2}
    added = [{"content": token, "special": False} for token in tokens]
    (path := tmp_path / "tokenizer.json").write_text(
        json.dumps({"model": vocabulary, "added_tokens": added}, **options)
    )
    assert read_added_tokens(path) == tokens


@pytest.mark.parametrize("content", [None, "", '{"added_tokens": [{"content": "<a', '{"added_tokens": [1]}'])
def test_a_tokenizer_that_is_missing_or_damaged_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(SparkgapError, match="cannot read the model's tokens"):
        Repairs.of(["control_tokens"], str(tmp_path))
    assert Repairs.of(["top_k"], str(tmp_path)).control_tokens is None


@given(st.lists(st.text("ab<\\]", min_size=2, max_size=4), min_size=1), st.text(f"ab<\\]{MARK}", max_size=12))
def test_spellings_may_overlap_and_contain_each_other(tokens, text):
    control, body = ControlTokens(tokens), {"text": text}
    assert control.mark_request(body) == (body["text"] != text)
    assert not any(token in body["text"] for token in tokens)
    assert Unmarker(control.first_characters, is_json=False).feed(body["text"]) == text


@pytest.mark.parametrize(
    "arguments", [r'{"a": "<\/think>"}', r'{"\u003c/think>": 1}', '{"a": "\\n</think>', r'"\u003c/think>"']
)
def test_an_escape_in_a_calls_arguments_hides_nothing(arguments):
    body = {"arguments": arguments}
    assert ControlTokens(["</think>"]).mark_request(body)
    assert f"<{MARK}/think>" in body["arguments"]


def test_a_text_that_is_plain_elsewhere_is_still_parsed_as_arguments():
    body = {"text": (arguments := json.dumps({"a": "<\nb>"})), "arguments": arguments}
    assert ControlTokens(["<\nb>"]).mark_request(body)
    assert (body["text"], json.loads(body["arguments"])) == (arguments, {"a": f"<{MARK}\nb>"})


def places(value):
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(each, dict | list):
            yield from places(each)


@pytest.mark.parametrize("api", APIS.values(), ids=list(APIS))
def test_a_malformed_request_is_left_for_the_engine_to_refuse(api):
    """Each value of a request in turn becomes each kind of JSON."""
    history = api.user(["<", "a>"]) + api.assistant(Turn("a", "b", [("tool", {})])) + api.result(["<", "a>"])
    fields = {"tool_choice": {"type": "function", "name": "a"}, "top_k": 0, "chat_template_kwargs": {"thinking": True}}
    text, tokens = json.dumps(api.request("a", history, {"tool": {}}) | fields), ControlTokens(["<a>"])
    for number in range(len(list(places(json.loads(text))))):
        for wrong in (None, 1, "<a>", [[]], {"a": {}}):
            holder, key = list(places(body := json.loads(text)))[number]
            holder[key] = wrong
            responses_fields.repair_request(body)
            for edit in BY_PATH[api.path].edits.values():
                edit(body)
            tokens.mark_request(body)
            assert "<a>" not in json.dumps(body | {"model": ""})


@pytest.mark.parametrize(
    ("api", "last", "status"),
    [
        ("chat", {"error": {"message": "CudaFailed", "type": "server_error"}}, 500),
        ("messages", {"type": "error", "error": {"message": "No.", "type": "invalid_request_error"}}, 400),
        ("responses", {"type": "response.failed", "response": {"error": {"message": "CudaFailed"}}}, 500),
        *((api, {"choices": [{"index": 0, "delta": {"content": "Half"}}]}, 502) for api in APIS),
    ],
)
def test_a_stream_that_fails_or_stops_short_never_becomes_a_whole_reply(api, last, status):
    with pytest.raises(ApiError) as raised:
        whole.assemble(BY_PATH[APIS[api].path].build_whole, f"data: {json.dumps(last)}\n\n".encode())
    assert raised.value.status == status

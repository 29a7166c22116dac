import ast
import json
import shlex
import sys
import tomllib
from dataclasses import replace

import pytest

from sparkgap.cli.agents import PROGRAMS, invocation
from sparkgap.cli.connect import Access
from tests.bed.head import CHECKOUT

MODEL = "é😀 $key `id` 'a' \"b\" \\ {c}"
ACCESS = Access("http://[::1]:8888", "k'$(id)", MODEL, 65536, 1800)
# This stand-in, like TensorFold's server and `transformers serve`, does not list its context.
NO_CONTEXT = [sys.executable, "-m", "tensorfold_server", "--port"]
STANDIN_PATH = {"PYTHONPATH": str(CHECKOUT / "tests/bed")}


@pytest.mark.parametrize(
    ("client", "word"),
    [
        ("claude-code", f"ANTHROPIC_MODEL={MODEL}"),
        ("aider", f"AIDER_MODEL=openai/{MODEL}"),
        ("open-webui", f"OPENAI_API_KEY={ACCESS.key}"),
    ],
)
def test_a_users_text_stays_text_in_the_shell(client, word):
    assert word in shlex.split(ACCESS.configuration(client), comments=True)


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_a_users_text_stays_text_in_python(client):
    nodes = ast.walk(ast.parse(ACCESS.configuration(client)))
    assert {MODEL, ACCESS.key} <= {node.value for node in nodes if isinstance(node, ast.Constant)}


def test_a_users_text_stays_text_in_toml_and_json():
    assert tomllib.loads(ACCESS.configuration("codex"))["model"] == MODEL
    config = json.loads(ACCESS.configuration("opencode").partition("\n")[2])
    assert config["model"] == f"sparkgap/{MODEL}"
    assert config["provider"]["sparkgap"]["models"][MODEL]["limit"] == {"context": 65536, "output": 16384}
    metadata = json.loads(ACCESS.configuration("aider").partition("metadata.json: ")[2])
    assert metadata[f"openai/{MODEL}"]["max_input_tokens"] == 65536


def opencode_model(access):
    return json.loads(access.configuration("opencode").partition("\n")[2])["provider"]["sparkgap"]["models"][MODEL]


def test_opencode_learns_what_the_model_can_do():
    able = opencode_model(replace(ACCESS, thinks=True, reasoning_efforts=("max",)))
    assert able["modalities"] == {"input": ["text", "image"], "output": ["text"]}
    assert (able["reasoning"], able["variants"]) == (True, {"max": {"reasoningEffort": "max"}})
    plain = opencode_model(replace(ACCESS, images=False))
    assert (plain["modalities"]["input"], plain["attachment"], plain["reasoning"]) == (["text"], False, False)


def test_claude_code_keeps_its_prompt_cacheable():
    assert {"CLAUDE_CODE_ATTRIBUTION_HEADER=0", "ENABLE_TOOL_SEARCH=false"} <= {
        *ACCESS.configuration("claude-code").split()
    }


def test_what_the_engine_does_not_say_is_read_from_the_model(head):
    (model := head.folder / "model").mkdir()
    (model / "config.json").write_text("{}")
    head.up(head.recipe(engine="command", model=str(model), args=[*NO_CONTEXT, "{engine_port}"], env=STANDIN_PATH))
    for config, context, images in [
        ('{"max_position_embeddings": 8192}', 8192, False),
        ('{"text_config": {"max_position_embeddings": 4096}, "img_processor": {}}', 4096, True),
        ("[", 131_072, True),
    ]:
        (model / "config.json").write_text(config)
        ran = head.run("connect", "--json")
        access = json.loads(ran.stdout)
        assert (access["context"], access["images"], "guess" in ran.stderr) == (context, images, config == "[")


@pytest.mark.parametrize("client", PROGRAMS)
def test_an_agent_that_is_started_gets_the_key_in_a_variable_and_not_in_argv(client):
    arguments, variables = invocation(client, ACCESS.configuration(client))
    assert ACCESS.key in "".join(variables.values()) and ACCESS.key not in "".join(arguments)
    if client == "codex":
        assert tomllib.loads("\n".join(arguments[1::2])) == tomllib.loads(ACCESS.configuration(client))

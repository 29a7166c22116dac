import ast
import json
import shlex
import tomllib

import pytest

from sparkgap.cli.connect import Access

MODEL = "é😀 $key `id` 'a' \"b\" \\ {c}"
ACCESS = Access("http://[::1]:8888", "k'$(id)", MODEL, 65536, 1800)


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
    assert config["provider"]["sparkgap"]["models"] == {MODEL: {"limit": {"context": 65536, "output": 16384}}}

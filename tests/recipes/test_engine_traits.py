"""What an engine is like is said in engines/, and a new one takes a single class."""

import ast

import pytest

from sparkgap.checkpoint.contents import Contents
from sparkgap.engines import ENGINES
from sparkgap.engines.base import Engine
from sparkgap.engines.options import QUANTITIES
from tests.bed.head import CHECKOUT
from tests.checks.cases import desk, home, severities  # noqa: F401 - fixtures

SOURCE = CHECKOUT / "src/sparkgap"
MAY_BRANCH = ("engines/", "config/foreign/", "node/")
NAMES = {*ENGINES, *(type(engine).__name__ for engine in ENGINES.values())}


def branches_on_a_name(source):
    """The lines that compare with, match or index by an engine's name or class, or collect several names."""
    for node in ast.walk(ast.parse(source)):
        asks = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("isinstance", "startswith"))
        if asks or isinstance(node, ast.Compare | ast.MatchValue | ast.MatchClass | ast.Subscript):
            parts, least = ast.walk(node), 1
        elif isinstance(node, ast.Tuple | ast.Set | ast.Dict):
            parts, least = ast.iter_child_nodes(node), 2
        else:
            continue
        words = {part.id if isinstance(part, ast.Name) else getattr(part, "value", None) for part in parts}
        # "command" is also a word of its own, as in a result's `command`.
        if len(words & NAMES) >= least and (words & NAMES != {"command"} or "engine" in ast.unparse(node)):
            yield node.lineno


@pytest.mark.parametrize(
    "line", ['x.engine == "command"', 'x in ("a", "vllm")', "isinstance(x, Vllm)", 'X = {"vllm": 1, "sglang": 2}']
)
def test_a_branch_on_a_name_is_seen(line):
    assert list(branches_on_a_name(line))


def test_no_other_package_branches_on_an_engines_name():
    paths = [path for path in SOURCE.rglob("*.py") if not str(path.relative_to(SOURCE)).startswith(MAY_BRANCH)]
    assert [f"{path}:{line}" for path in paths for line in branches_on_a_name(path.read_text())] == []


def test_engines_spell_only_quantities_that_exist():
    assert {quantity for engine in ENGINES.values() for quantity in engine.spellings} == QUANTITIES.keys()


def test_a_new_engine_is_planned_and_checked(desk, monkeypatch):  # noqa: F811
    monkeypatch.setitem(ENGINES, "newcomer", None)  # so that it is removed afterwards

    class Newcomer(Engine, name="newcomer"):
        entrypoint = ["newcomer", "serve"]
        spellings = {"context": "--ctx-size"}
        refuses_bad_values = True

    keys = {"engine": "newcomer", "required_nodes": 1}
    plan = desk.case(desk.recipe("--ctx-size", 4096, **keys)).plan
    address = ["--host", "127.0.0.1", "--port", str(plan.engine_port)]
    assert plan.ranks[0].argv == ["newcomer", "serve", plan.ranks[0].model_folder, *address, "--ctx-size", "4096"]
    short = Contents(config={"max_position_embeddings": 2048})
    assert severities(desk.judge(short, "--ctx-size", 4096, **keys)) == {"context-too-long": "error"}

"""The call mechanism: core/rpc.py on the head, node/calls.py and node/agent.py on the node."""

import ast
import asyncio
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import sparkgap
from sparkgap.cluster.node import HEAD, Node
from sparkgap.core import rpc
from sparkgap.core.errors import NodeError
from sparkgap.node import agent, facts, host
from sparkgap.node.calls import MARK, TIME_LIMITS

SOURCE = Path(sparkgap.__file__).parent


def modules(folder):
    return [(path, ast.parse(path.read_text())) for path in sorted(folder.rglob("*.py"))]


class ScriptedWorker(Node):
    """A STAND-IN for a node program that gives a wrong answer, which the real one cannot be made to."""

    def __init__(self, answer):
        super().__init__(1, "spark-b")
        self.answer = answer

    async def _start(self):
        script = 'printf "%s\\n" "$@"; cat >/dev/null'
        return await rpc.spawn(["sh", "-c", script, "sh", MARK + '{"sparkgap": "ready"}', self.answer], 2**16)


@pytest.mark.parametrize("answer", ['{"result": {"total_bytes": "much"}}', '{"result": null}', "cut", "5", "{}"])
def test_an_answer_of_the_wrong_type_is_an_error_that_names_the_node(answer):
    with pytest.raises(NodeError, match=r"^worker spark-b: its answer to `memory` is not valid"):
        asyncio.run(ScriptedWorker(MARK + answer).run(facts.memory))


@pytest.mark.parametrize("stray", ["Welcome to Ubuntu\n", "no line break", '{"result": 7}\n', "5\n", "\udcff\n\n"])
def test_what_else_a_worker_prints_is_ignored(stray):
    assert asyncio.run(ScriptedWorker(stray + MARK + '{"result": null}').run(agent.ping)) is None


def test_a_call_that_takes_too_long_is_given_up_and_the_next_one_connects_anew(monkeypatch):
    async def calls():
        async with Node(0, HEAD) as node:
            monkeypatch.setitem(TIME_LIMITS, host.driver, 0)
            with pytest.raises(NodeError, match=r"^head: it is unreachable: no answer in time"):
                await node.run(host.driver)
            assert await node.run(agent.ping) is None

    asyncio.run(calls())


def test_an_idle_node_program_keeps_sending_so_that_a_dead_connection_is_noticed():
    code = "from sparkgap.node import agent, calls; calls.HEARTBEAT_S = 0.01; agent.serve()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        assert [program.stdout.readline() for _ in range(3)][1:] == [b"\n", b"\n"]
        program.stdin.close()
        assert program.wait(30) == 0


def test_the_node_program_imports_only_itself_and_the_standard_library():
    imported = set()
    for _, tree in modules(SOURCE / "node"):
        for statement in ast.walk(tree):
            if isinstance(statement, ast.Import):
                imported |= {alias.name for alias in statement.names}
            elif isinstance(statement, ast.ImportFrom):
                imported.add(statement.module)
    others = {name.partition(".")[0] for name in imported if not f"{name}.".startswith("sparkgap.node.")}
    assert "os" in others
    assert others <= sys.stdlib_module_names - {"tomllib"}  # It is new in Python 3.11.


def test_every_function_that_the_head_calls_is_registered_and_no_other():
    called = {function for path, tree in modules(SOURCE) for function in called_functions(path, tree)}
    assert facts.read in called
    assert called <= TIME_LIMITS.keys()
    assert {each for each in TIME_LIMITS if each.__module__.startswith("sparkgap.node.")} <= called


def called_functions(path, tree):
    """Each `f` in `X.run(f, ...)`, `X.follow(_, f, ...)` and `X.send(_, f, ...)`."""
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            place = {"run": 0, "follow": 1, "send": 1}.get(call.func.attr, len(call.args))
            if place < len(call.args) and isinstance(call.args[place], ast.Name | ast.Attribute):
                parts = path.relative_to(SOURCE.parent).with_suffix("").parts
                found = importlib.import_module(".".join(parts).removesuffix(".__init__"))
                for name in ast.unparse(call.args[place]).split("."):
                    found = getattr(found, name, None)
                if inspect.isfunction(found):
                    yield found


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("sparkgap.node.keeper", {"dataclasses", "pickle", "hashlib", "socket"}),
        ("sparkgap.node.facts", {"logging", "urllib.request"}),
        ("sparkgap.checkpoint.hub_client", {"pydantic", "huggingface_hub"}),
    ],
)
def test_what_starts_at_every_launch_imports_nothing_slow(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    assert not unwanted & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

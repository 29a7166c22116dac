"""The stand-in for TensorFold's server, behind a real gateway with the default recipe's repairs."""

import json
import sys

from sparkgap.recipes.recipe import REPAIRS
from tests.bed.head import CHECKOUT, NO_PROXY
from tests.bed.tensorfold_server.model import CONTROL_TOKENS
from tests.bed.tensorfold_server.requests import EFFORTS

MODEL = "standin-model"


def serve_repaired(head, *flags, context=262_144, **settings):
    """Starts it with `sparkgap up`, and returns the engine's own URL."""
    (model := head.folder / "model").mkdir()
    added = [{"id": number, "content": token, "special": number < 2} for number, token in enumerate(CONTROL_TOKENS)]
    (model / "tokenizer.json").write_text(json.dumps({"added_tokens": added, "model": {"vocab": {"a": 99}}}))
    args = [sys.executable, "-m", "tensorfold_server", "--port", "{engine_port}", "--context", str(context)]
    args += map(str, flags)
    keys = {"engine": "command", "model": str(model), "args": args, "env": {"PYTHONPATH": str(CHECKOUT / "tests/bed")}}
    keys |= {"repairs": list(REPAIRS), "known_limits": {"answers": "it is a stand-in"}}
    keys["reasoning_efforts"] = list(EFFORTS[1:])
    head.up(head.recipe(**keys, features=["thinking", "tools", "images", "anthropic", "responses"]), **settings)
    return f"http://127.0.0.1:{json.loads((head.state / 'order.json').read_text())['plan']['engine_port']}"


def seen_by(engine_url, last=0):
    """The requests that the engine got, each with what it made of it."""
    with NO_PROXY.open(f"{engine_url}/v1/seen?last={last}") as reply:
        return json.load(reply)

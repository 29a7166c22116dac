"""The stand-in for TensorFold's server, behind a real gateway with the default recipe's repairs."""

import json
import sys

from sparkgap.recipes.recipe import REPAIRS
from tests.bed.head import CHECKOUT
from tests.bed.tensorfold_server.model import CONTROL_TOKENS

MODEL = "standin-model"


def serve_repaired(head, *flags, **settings):
    """Starts it with `sparkgap up`, and returns the engine's own URL."""
    (model := head.folder / "model").mkdir()
    added = [{"id": number, "content": token, "special": number < 2} for number, token in enumerate(CONTROL_TOKENS)]
    (model / "tokenizer.json").write_text(json.dumps({"added_tokens": added, "model": {"vocab": {"a": 99}}}))
    args = [sys.executable, "-m", "tensorfold_server", "--port", "{engine_port}", *map(str, flags)]
    keys = {"engine": "command", "model": str(model), "args": args, "env": {"PYTHONPATH": str(CHECKOUT / "tests/bed")}}
    keys |= {"repairs": list(REPAIRS), "known_limits": {"answers": "it is a stand-in"}}
    head.up(head.recipe(**keys, features=["thinking", "tools", "images", "anthropic", "responses"]), **settings)
    return f"http://127.0.0.1:{json.loads((head.state / 'order.json').read_text())['plan']['engine_port']}"

"""Facts about the published checkpoints, and logs of real engines that we made fail.

`inventory/` lists each checkpoint's tensors. We derived the lists, and each says what it was checked against.
A tensor's `pattern` is its name, in which `{X}` takes every value in the inclusive ranges of `index.X`. `tp` is how
vLLM splits the stored tensor among ranks. A tensor lies in the shard that has its longest prefix.
"""

import json
from pathlib import Path

DATA = Path(__file__).parent


def read_inventory(name):
    return json.loads((DATA / f"inventory/{name}.json").read_text())

"""Facts about the published checkpoints, and logs of real engines that we made fail.

`inventory/` lists each checkpoint's tensors. We derived the lists, and each says what it was checked against.
A tensor's `pattern` is its name, in which `{X}` takes every value in the inclusive ranges of `index.X`. `tp` is how
vLLM splits the stored tensor among ranks. A tensor lies in the shard that has its longest prefix.

`reported-errors.tsv` has error lines that Spark owners reported, each after the id of the finding that explains it.
"""

import json
from pathlib import Path

DATA = Path(__file__).parent


def read_inventory(name):
    return json.loads((DATA / f"inventory/{name}.json").read_text())

"""A STAND-IN for vLLM in an image. It opens the plugin and this rank's files as the loader does, then serves noise."""

import argparse
import json
import runpy
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

if __name__ == "__main__":
    from sparkgap_vllm.checkpoint import shards
    from sparkgap_vllm.engram import tables

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("words", nargs=2, type=Path)
    parser.add_argument("--node-rank", type=int)
    parser.add_argument("--model-loader-extra-config.engram", dest="engram", type=Path)
    options = parser.parse_known_args()[0]
    model = options.words[1]
    config = SimpleNamespace(**json.loads((model / "config.json").read_text())["text_config"])

    assert any(each.module.startswith("sparkgap_vllm") for each in entry_points(group="vllm.general_plugins"))
    assert any(name.endswith(".trellis") for name in shards.checkpoint_in(model))
    for table in tables.find_repacked(options.engram, config):
        # The ranks take the columns in turn, so only rank 0 has the first.
        assert (f"layers.{table.layer}.engram.embed.from_row.0" in table.stored) == (options.node_rank == 0)
    runpy.run_path("/standin_engine.py", run_name="__main__")

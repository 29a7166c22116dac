"""The commands, given a model in place of a recipe."""

import json
import tomllib

from tests.bed.standin_hub import COMMIT, standin_hub
from tests.checks import inventory


def test_a_hub_model_is_planned_and_saved_from_its_headers_and_nothing_is_stored(head, tmp_path):
    config = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 8192}
    inventory.write_shard(shard := tmp_path / "shard", [("model.norm.weight", "BF16", [2**22], 2**23)])
    files = {"config.json": json.dumps(config).encode(), "model.safetensors": shard}
    with standin_hub(files | {"chat_template.jinja": b"[TOOL_CALLS]"}) as hub:
        head.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        said = head.run("recipes", "org/model", "--sparks=2", "--save", path := tmp_path / "mine.toml").stdout
    assert "mistral for tools" in said and "Context: 8,192 tokens" in said
    assert tomllib.loads(path.read_text())["model_revision"] == COMMIT
    assert hub.sent["model.safetensors"] < 2**21
    assert not list(tmp_path.glob("hub/**/*.json")) + list(head.folder.rglob("*.json"))
    assert head.json("recipes", path)["recipes"][0]["settings"]["context"]["value"] == 8192
    assert "--yes" in head.run("recipes", "starter", "--save", path, status=1).stderr


def test_a_folder_is_checked_and_what_is_no_whole_model_is_named(head, tmp_path):
    folder = inventory.write_llama(tmp_path / "my model")
    found = head.json("check", folder, "--sparks=1")
    assert (found["ok"], found["recipe"], found["memory"]["context"]) == (True, str(folder), 131072)
    assert "Nodes: one Spark holds its 2.8 GiB of weights." in found["reasons"]
    (folder / "model-00002-of-00003.safetensors").unlink()
    assert "00002-of-00003.safetensors is missing" in head.run("check", folder, status=1).stdout
    (other := tmp_path / "other").mkdir()
    (other / "model.gguf").write_bytes(b"GGUF")
    assert "GGUF needs llama.cpp" in head.run("up", other, status=1).stderr

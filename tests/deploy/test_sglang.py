"""The catalog's four-Spark recipe from bare hosts to a reply: real sshd, registry and containers, stand-in programs."""

import json
import random

import pytest

from sparkgap.config import loading
from tests.bed import containers, hosts, rails, sglang_source, standin_sglang
from tests.bed.standin_hub import standin_hub

pytestmark = pytest.mark.engine

RECIPE = "deepseek-v4.1-flash-4x"
TEXT = {"num_hidden_layers": 40, "num_attention_heads": 64, "engram_layer_ids": [1, 14], "engram_head_dim": 256}
CONFIG = {"model_type": "deepseek_v41", "text_config": TEXT}


def shard(tensors):
    header, body = {}, b""
    for name, (dtype, rows, width) in tensors.items():
        header[name] = {"dtype": dtype, "shape": [rows, width], "data_offsets": [len(body), len(body) + rows * width]}
        body += random.Random(name).randbytes(rows * width)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def checkpoint():
    """Tiny, with Engram tables whose rows do not divide by four, as the real ones' do not."""
    matrices = dict.fromkeys(["layers.0.attn.wq_a.weight", "mtp.0.attn.wq_a.weight"], ("F8_E4M3", 1024, 1024))
    shards = {"model-00001-of-00003.safetensors": matrices}
    for number, layer in enumerate(standin_sglang.ENGRAM_LAYERS, 2):
        shards[f"model-0000{number}-of-00003.safetensors"] = {
            f"layers.{layer}.engram.embed.weight": ("F8_E4M3", 1000 + layer, 256),
            f"layers.{layer}.engram.embed.scale": ("F8_E8M0", 1000 + layer, 8),
        }
    index = {"weight_map": {tensor: name for name, tensors in shards.items() for tensor in tensors}}
    small = {"config.json": CONFIG, "model.safetensors.index.json": index, "tokenizer.json": {"added_tokens": []}}
    files = {name: json.dumps(content).encode() for name, content in small.items()}
    return files | {name: shard(tensors) for name, tensors in shards.items()}


@pytest.fixture
def bed(tmp_path):
    if reason := hosts.why_not() or containers.why_not():
        pytest.skip(reason)
    with hosts.Bed(tmp_path / "bed", 4, private=[tmp_path]) as bed:
        rails.cable_twins(bed, gids=[3, 5, 3, 4])
        yield bed


@pytest.fixture
def stores(bed):
    with containers.bare_runtimes(bed) as stores:
        yield stores


def packed_files(folder):
    return sorted(path.name for path in folder.rglob("engram-l*.bin"))


def test_from_four_bare_hosts_through_a_rehearsal_to_a_reply(bed, stores, cluster, tmp_path):
    (flags := tmp_path / "flags.json").write_text(json.dumps(sglang_source.flags()))
    programs = dict.fromkeys(["/usr/bin/sglang", "/opt/dsv41/scripts/pack_engram.py"], standin_sglang.__file__)
    programs[str(standin_sglang.FLAGS)] = flags
    # The image's own entrypoint would start another launcher.
    lines = ["ENV PATH=/usr/bin", 'ENTRYPOINT ["python3", "-u", "/opt/dsv41/boot.py"]']
    recipe = loading.load(RECIPE).recipe
    cluster.env |= {"SPARKGAP_CONTAINER_RUNTIME": "podman", "HF_TOKEN": "hf_secret"}
    # The recipe is as it ships, so it asks for a Spark's memory and disk.
    up = ["up", RECIPE, "--yes", "--set=min_avail_gib=0", "--set=waive=disk-space", "--set=parallel=6"]

    with bed.on_head(), standin_hub({}) as hub, containers.published(bed.hosts[0], programs, lines) as image:
        hub.publish(recipe.model, files := checkpoint(), recipe.model_revision)
        cluster.env["HF_ENDPOINT"] = hub.url
        started = cluster.run(*up, f"--set=image={image}", "--rehearse").stderr
        assert "The rehearsal passed." in started.partition("Download ")[0], started
        request = {"model": "deepseek-v4.1-flash", "messages": []}
        key = {"Authorization": f"Bearer {cluster.run('key').stdout.strip()}"}
        assert cluster.http("/v1/chat/completions", request)[0] == 401
        reply = json.loads(cluster.http("/v1/chat/completions", request, key)[2])
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("deepseek-v4.1-flash", "word")
    assert all(len(content) <= hub.sent[name] < 2 * len(content) for name, content in files.items() if "model-" in name)
    homes = [cluster.folder, *(worker.home for worker in bed.hosts[1:])]
    for rank, home in enumerate(homes):
        assert packed_files(home) == [f"engram-l1-r{rank}of4.bin", f"engram-l14-r{rank}of4.bin"]

    # With neither hub nor registry, two workers that swap ranks pack again, and no other node does.
    cluster.run("down")
    cluster.run(*up, f"--set=image={image}", "--set=workers=worker2,worker1,worker3")
    assert [len(packed_files(home)) for home in homes] == [2, 4, 4, 2]
    cluster.run("down")
    assert [containers.names(store) for store in stores] == [[]] * 4

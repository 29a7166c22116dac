"""The catalog's TensorFold recipe from bare hosts to a reply: real sshd, registry and containers, stand-in programs."""

import hashlib
import io
import json
import re
import tarfile
import time
import tomllib

import numpy as np
import pytest
from safetensors.numpy import save

from sparkgap.recipes.recipe_file import CATALOG
from tests.bed import containers, rails, standin_tensorfold
from tests.bed.head import eventually
from tests.bed.standin_hub import standin_hub

pytestmark = pytest.mark.engine  # It takes as long as one.

TEXT = (CATALOG / "deepseek-v4.1-flash.toml").read_text()
RECIPE = tomllib.loads(TEXT)
SHARDS = {f"model-0000{n}-of-00003.safetensors": {f"layers.{n}.w": np.full(2**18, n, np.float32)} for n in (1, 2, 3)}
PACK = {name: save(tensors) for name, tensors in SHARDS.items()} | {
    "config.json": b'{"standin_seconds": 1}',
    "tokenizer.json": b'{"a": 0}',
    "chat_template.jinja": b"one growing string",
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {tensor: name for name, tensors in SHARDS.items() for tensor in tensors}}
    ).encode(),
}
ENGRAM = {name: name.encode() * 40_000 for name in [*standin_tensorfold.ENGRAM, "model-00001-of-00048.safetensors"]}
IMAGE_LINES = [
    "ENV PATH=/opt/tensorfold/native/bin:/opt/tensorfold/bin:/usr/bin",
    'ENTRYPOINT ["/usr/bin/env"]',
    "LABEL tf.patches=7c9bf5d36350",
]


def kit_archive(commit):
    shipped = dict.fromkeys(("aot/aot.json", "engram.json", "rope.json", "vision/torch_fmha_sm120.cubin"), b"{}")
    listed = shipped | {name: name.encode() for name in standin_tensorfold.ROPE}
    listed["vision/gate_bias_vl.safetensors"] = b"that of another pack"
    manifest = "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in listed.items())
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, content in (shipped | {"MANIFEST": manifest.encode(), "../README.md": b""}).items():
            member = tarfile.TarInfo(f"deepseek-v4.1-tensorfold-tp2-2xgb10-{commit}/kit/{name}".replace("kit/../", ""))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def pointed_at(hub, image):
    """The recipe with only its pins and sizes changed: no stand-in can have a real file's hash."""
    inputs, text = RECIPE["inputs"], TEXT.replace(RECIPE["docker_image"], image)
    archive = kit_archive(inputs["kit_archive"]["url"].rpartition("/")[2])
    for name, content in {"kit_archive": archive, "template": b"in pieces"}.items():
        hub.pages[path := inputs[name]["url"].removeprefix("https:/")] = content
        text = text.replace(inputs[name]["url"], hub.url + path)
        text = text.replace(inputs[name]["sha256"], hashlib.sha256(content).hexdigest())
    hub.publish(RECIPE["model"], PACK, RECIPE["model_revision"])
    hub.publish(inputs["engram"]["hub"], ENGRAM, inputs["engram"]["revision"])
    return re.sub(r"(size_gb|image_gb|min_avail_gib) = [\d.]+", r"\1 = 0.01", text)


@pytest.fixture(params=["podman", "docker"])
def stores(request, bed):
    if reason := containers.why_not():
        pytest.skip(reason)
    rails.cable_twins(bed, gids=[3, 5])
    with containers.bare_runtimes(bed, request.param) as stores:
        yield request.param, stores


def files_under(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def served_weights(cluster):
    return eventually(lambda: re.findall(r"serving weights (\w+)", cluster.run("logs").stdout))[-1]


def kill_in_each_step(cluster, recipe):
    """Runs `prepare` again and again, killing it soon after it begins a step that is new, until it ends by itself."""
    seen = {"Check 2 nodes"}
    while True:
        process = cluster.spawn("prepare", recipe)
        titles = (line[5:].strip() for line in iter(process.stderr.readline, "") if line.startswith("...  "))
        if not (title := next((each for each in titles if each not in seen), None)):
            assert process.wait() == 0
            return
        time.sleep(0.8 if title.startswith("Write") else 0.05)
        process.kill()
        process.wait()
        seen.add(title)
        yield title


def test_from_bare_hosts_to_a_reply(bed, stores, cluster):
    (runtime, stores), (head, worker) = stores, bed.hosts
    cluster.env |= {"SPARKGAP_CONTAINER_RUNTIME": runtime, "SPARKGAP_HOST": "127.0.0.1", "HF_TOKEN": "hf_secret"}
    programs = dict.fromkeys(standin_tensorfold.PROGRAMS, standin_tensorfold.__file__)
    with bed.on_head(), standin_hub({}) as hub, containers.published(head, programs, IMAGE_LINES) as image:
        cluster.env["HF_ENDPOINT"] = hub.url
        (recipe := cluster.folder / "tensorfold.toml").write_text(pointed_at(hub, image))

        killed_in = set(kill_in_each_step(cluster, recipe))
        assert {title.split()[0] for title in killed_in} >= {"Fetch", "Pull", "Download", "Copy", "Write"}
        eventually(lambda: not containers.names(stores[0]))
        sent = hub.sent.copy()
        again = cluster.run("up", recipe, "--set=parallel=2", "--set=graphs=off", "--set=context=8192").stderr
        assert (re.findall("Pull|Fetch|Download|Copy|Write", again), hub.sent) == ([], sent)
        reply = cluster.http("/v1/chat/completions", {"model": "DeepSeek-V4.1-Flash-1017", "messages": []})
        assert json.loads(reply[2])["choices"][0]["message"]["content"] == "word"

    # Each node has what it reads and no more, and the copies went over the rails.
    on_worker, on_head = files_under(worker.home / ".cache"), files_under(cluster.folder / "home/cache/derived")
    assert [name for name in on_worker if name.startswith(("model-", "rank"))] == [
        "model-00003-of-00003.safetensors",
        *standin_tensorfold.ENGRAM[2:],
        f"rank1of2-{'0' * 20}.bin",
    ]
    assert [name for name in on_head if name.startswith("rank")] == [f"rank0of2-{'0' * 20}.bin"]
    assert "model-00001-of-00048.safetensors" not in hub.sent
    assert all(rails.received_bytes(worker, interface) > 2**16 for interface, *_ in rails.TWINS)
    assert rails.received_bytes(worker, "fab0") < sum(rails.received_bytes(worker, twin[0]) for twin in rails.TWINS) / 2
    assert "rank 1 has GID index 5 on rocep1s0f1,roceP2p1s0f1" in cluster.run("logs").stdout

    # From here on there is neither a hub nor a registry.
    stock, overlay = served_weights(cluster), cluster.folder / "overlay.safetensors"
    overlay.write_bytes(save({"layers.2.w": np.zeros(2**18, np.float32)}))
    assert "has no flag --thinking-budget" in cluster.run("check", recipe, "--set=thinking_budget=9", status=1).stdout
    assert "sparkgap down" in cluster.run("restart", f"--set=overlay={overlay}", status=1).stderr
    cluster.run("down")
    cluster.up(recipe, overlay=overlay, drafts="off")
    assert served_weights(cluster) != stock
    cluster.run("down")
    assert cluster.json("prepare", recipe)["changed"] is False
    cluster.up(recipe)
    assert served_weights(cluster) == stock
    cluster.run("down")
    assert [containers.names(store) for store in stores] == [[], []]


@pytest.mark.parametrize("stores", ["podman"], indirect=True)
def test_its_rehearsal_finds_the_node_whose_containers_get_no_gpu(bed, stores, cluster):
    cluster.env |= {"SPARKGAP_CONTAINER_RUNTIME": "podman", "SPARKGAP_HOST": "127.0.0.1"}
    for host in bed.hosts:
        containers.plug_in_gpu(host)
    programs = dict.fromkeys(standin_tensorfold.PROGRAMS, standin_tensorfold.__file__)
    with bed.on_head(), standin_hub({}) as hub, containers.published(bed.hosts[0], programs, IMAGE_LINES) as image:
        cluster.env["HF_ENDPOINT"] = hub.url
        (recipe := cluster.folder / "tensorfold.toml").write_text(pointed_at(hub, image))
        containers.offer_gpu(bed.hosts[0])
        error = cluster.run("up", recipe, "--rehearse", "--yes", status=1).stderr
        assert (
            "worker worker1: a container of the image does not get the GPU." in error and "Container Toolkit" in error
        )
        assert not list(cluster.folder.rglob("models--*"))

        containers.offer_gpu(bed.hosts[1])
        done = cluster.json("check", recipe, "--rehearse")["rehearsal"]
    steps = {step["name"]: (step["result"], step["detail"]) for step in done["steps"]}
    assert (done["result"], steps["link"][0], steps["gpu"]) == ("skip", "pass", ("pass", "The image sees NVIDIA GB10."))

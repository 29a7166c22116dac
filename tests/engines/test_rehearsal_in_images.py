"""Rehearsals from two bare hosts, in containers. The image's packages are mounted, since they are too large to copy."""

from pathlib import Path

import pytest

from sparkgap.config import loading
from sparkgap_vllm.synthetic import TINY, Form
from sparkgap_vllm.synthetic.files import write_description
from tests.bed import containers, engines, standin_plugin_rank, vllm_source
from tests.bed.standin_hub import standin_hub

pytestmark = pytest.mark.engine
BEFORE_THE_PROMPT = ["checks", "engine", "link", "collectives", "model", "start", "decode"]


@pytest.fixture
def hub(bed, cluster):
    with bed.on_head(), standin_hub({}) as hub:
        cluster.env |= {"HF_ENDPOINT": hub.url, "SPARKGAP_CONTAINER_RUNTIME": "podman"}
        yield hub


@pytest.fixture
def rehearse(bed, cluster, hub, tmp_path):
    """Gives the steps that passed, in an image whose `vllm` is that script and which has these packages first."""
    if reason := containers.why_not():
        pytest.skip(reason)
    environment = engines.vllm().parents[1]
    site = next(environment.glob("lib/*/site-packages")).relative_to(environment)

    def run(recipe, *words, script, packages=()):
        folders = {f"/packages/{number}": each for number, each in enumerate([*packages, environment / site])}
        texts = {"bin/vllm": f"#!/opt/bin/python3\n{script.read_text()}", f"{site}/own.pth": "\n".join(folders)}
        files = {"/opt/bin/python3": environment / "bin/python3", "/bin/sh": "/bin/sh"}
        for name, text in (texts | {"pyvenv.cfg": "home = /usr/bin"}).items():
            files[f"/opt/{name}"] = path = tmp_path / Path(name).name
            path.write_text(text)
        volumes = ["/usr:/usr:ro", *(f"{here}:{inside}:ro" for inside, here in folders.items())]
        with (
            containers.bare_runtimes(bed, volumes=volumes) as stores,
            containers.published(bed.hosts[0], files, ["ENV PATH=/opt/bin:/usr/bin"]) as image,
        ):
            done = cluster.json("check", recipe, "--rehearse", "--yes", f"--set=image={image}", *words)["rehearsal"]
            assert [containers.names(store) for store in stores] == [[], []]
        assert (done["result"], done["settings"]) == ("pass", {}), done
        assert not list(tmp_path.rglob("models--*")) + list(tmp_path.rglob("model-*.safetensors"))
        return [step["name"] for step in done["steps"] if step["result"] == "pass"]

    return run


def test_a_sound_recipe_passes_on_real_vllm_with_a_few_mb_of_its_model(rehearse, cluster, hub):
    hub.publish("org/model", engines.two_rank_files())
    keys = {"args": [*engines.VLLM_ARGS, "--max-model-len", "16384"], "env": engines.VLLM_ENV}
    recipe = cluster.recipe(engine="vllm", model="org/model", required_nodes=2, docker_image="localhost/any:1", **keys)
    assert rehearse(recipe, script=engines.QUICK_VLLM) == [*BEFORE_THE_PROMPT, "prompt"]
    assert hub.sent.total() < 20e6


def test_the_plugins_recipe_generates_its_model_in_the_image_and_repacks_it_on_each_node(rehearse, hub, tmp_path):
    """The checks read vLLM 0.36's code, but its server needs a GPU, so a stand-in opens the files and answers."""
    recipe = loading.load(name := "deepseek-v4.1-flash-vllm").recipe
    write_description(pack := tmp_path / "pack", TINY, Form.EXL3)
    hub.publish(recipe.model, {path.name: path.read_bytes() for path in pack.iterdir()}, recipe.model_revision)
    tables = recipe.inputs["engram"]
    hub.publish(tables.hub, dict.fromkeys(tables.files, b"never fetched"), tables.revision)
    words = ["--set=min_avail_gib=0", "--set=waive=disk-space", "--set=rdma=false", "--set=context=4096"]
    passed = rehearse(name, *words, script=Path(standin_plugin_rank.__file__), packages=[vllm_source.installed()[0]])
    assert passed[: len(BEFORE_THE_PROMPT)] == BEFORE_THE_PROMPT

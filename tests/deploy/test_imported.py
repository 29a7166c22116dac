"""Another launcher's recipe, served from a real container with the stand-in engine as its `vllm`."""

import json

import pytest
import yaml

from tests.bed import containers
from tests.bed.awkward import received
from tests.bed.head import STANDIN, eventually
from tests.bed.standin_hub import standin_hub
from tests.checks.launches import lay

pytestmark = pytest.mark.engine  # It takes as long as one.

COMMAND = """\
touch /srv/owned
vllm serve {model} --host {host} --port {port} \\
  --speculative-config '{{"model":"org/draft","num_speculative_tokens":{k}}}' \\
  --text '$(touch /srv/owned)'
"""


def test_a_recipe_serves_once_what_it_cannot_have_is_waived(bed, cluster):
    if reason := containers.why_not():
        pytest.skip(reason)
    keys = {"recipe_version": "1", "model": "org/model", "container": containers.IMAGE, "command": COMMAND}
    keys |= {"defaults": {"host": "0.0.0.0", "port": 8000, "k": 2}, "post_commands": ["touch /srv/owned"]}
    (recipe := cluster.folder / "theirs.yaml").write_text(yaml.safe_dump(keys))
    cluster.env["SPARKGAP_CONTAINER_RUNTIME"] = "podman"
    with containers.bare_runtimes(bed) as stores, bed.on_head(), standin_hub({"config.json": b"{}"}) as hub:
        containers.make_image(stores[0], containers.IMAGE, {"/usr/bin/vllm": STANDIN})
        hub.publish("org/draft", {"config.json": b'{"draft": true}'})
        cluster.env["HF_ENDPOINT"] = hub.url
        refusal = cluster.run("up", recipe, "--yes", status=1).stderr
        assert ("Finding: hook" in refusal, "Finding: script" in refusal) == (True, True)

        cluster.up(recipe, waive="hook,script", k=5)
        assert cluster.http("/v1/chat/completions", {"model": "org/model", "messages": []})[0] == 200
        eventually(lambda: "rank 0 env" in cluster.run("logs").stdout)
        *_, config, _, text = received(cluster, 0)[0]
        draft = json.loads(config)
        assert (draft["num_speculative_tokens"], text) == (5, b"$(touch /srv/owned)")
        reader = ["python3", "-c", f"print(open('{draft['model']}/config.json').read())"]
        assert "draft" in containers.podman(stores[0], "exec", *containers.names(stores[0]), *reader)
        cluster.run("down")
    assert not (bed.hosts[0].disk / "owned").exists()


TEMPLATE_MOD = "#!/usr/bin/env bash\nset -e\ncp chat.jinja $WORKSPACE_DIR/mine.jinja\necho $RANDOM$RANDOM > /applied\n"
# It needs the network, which in this bed only the head's loopback has.
PATCH_MOD = """#!/usr/bin/env python3
import os, pathlib, urllib.request
assert os.path.exists("/applied")
word = urllib.request.urlopen(os.environ["WORD_URL"]).read().decode()
server = pathlib.Path("/usr/bin/vllm")
server.write_text(server.read_text().replace('opening + "word"', f"opening + {word!r}"))
"""
RANK_MOD = "#!/usr/bin/env bash\necho $SPARKRUN_NODE_RANK $(</opt/files/note) > /rank\n"


def test_mods_reach_both_ranks_and_are_applied_once(bed, cluster):
    if reason := containers.why_not():
        pytest.skip(reason)
    files = {
        "mods/template/run.sh": TEMPLATE_MOD,
        "mods/template/chat.jinja": "templated ",
        "mods/patch/run.sh": "false",
    }
    clone = lay(
        cluster.folder / "clone", files | {"mods/rank/run.sh": RANK_MOD, "files/note": "hi", "run-recipe.py": ""}
    )
    cluster.env["SPARKGAP_CONTAINER_RUNTIME"] = "podman"  # Its service does not take the docker client's `commit`.
    with containers.bare_runtimes(bed) as stores, bed.on_head(), standin_hub({"config.json": b"{}"}) as hub:
        containers.make_image(stores[0], containers.IMAGE, {"/usr/bin/vllm": STANDIN})
        cluster.env["HF_ENDPOINT"], hub.pages["/word"] = hub.url, b"patched"
        keys = {"model": "org/model", "container": containers.IMAGE, "env": {"WORD_URL": f"{hub.url}/word"}}
        keys |= {"command": "vllm serve {model} -tp 2 --chat-template mine.jinja"}
        keys |= {"pre_exec": [{"copy": "files", "dest": "/opt/files"}], "mods": ["mods/template", "patch", "rank"]}
        recipe = lay(clone, {"recipes/theirs.yaml": yaml.safe_dump(keys)}) / "recipes/theirs.yaml"

        assert "| cp chat.jinja" in cluster.run("up", recipe, status=1).stderr
        assert "a mod failed: patch" in cluster.run("up", recipe, "--yes", status=1).stderr
        assert (containers.names(stores[0]), "sparkgap-mods" in containers.podman(stores[0], "images")) == ([], False)

        lay(clone, {"mods/patch/run.sh": PATCH_MOD})
        cluster.run("up", recipe, "--yes")
        reply = cluster.http("/v1/chat/completions", {"model": "org/model", "messages": []})[2]
        assert json.loads(reply)["choices"][0]["message"]["content"] == "templated patched"
        look = ["bash", "-c", "echo $(</rank); sha256sum /applied /usr/bin/vllm /mine.jinja"]
        received(cluster, 1)
        seen = [containers.podman(each, "exec", *containers.names(each), *look).split("\n", 1) for each in stores]
        assert seen == [["0 hi", seen[0][1]], ["1 hi", seen[0][1]]]
        assert not cluster.up(recipe)["changed"]
        cluster.run("down")
        assert not cluster.json("prepare", recipe)["changed"]

        containers.make_image(stores[0], containers.IMAGE, {"/usr/bin/vllm": STANDIN}, ["ENV PATH=/usr/bin NEWER=1"])
        (job,) = cluster.json("up", recipe, "--dry-run")["ranks"][0]["prepare"]
        assert job.startswith("apply pre_exec 1, template, patch, rank")

        cluster.run("disk", "remove", recipe, "--yes")
        left = [containers.podman(each, "images", "--format={{.Repository}}").split() for each in stores]
        assert (sorted(left[0]), left[1]) == (["<none>", "localhost/standin"], [])  # Both builds are the user's.

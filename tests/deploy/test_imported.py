"""Another launcher's recipe, served from a real container with the stand-in engine as its `vllm`."""

import json

import pytest
import yaml

from tests.bed import containers
from tests.bed.awkward import received
from tests.bed.head import STANDIN, eventually
from tests.bed.standin_hub import standin_hub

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

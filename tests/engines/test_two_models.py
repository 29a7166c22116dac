"""A real chat model and a real embedding model on one port, each on its own real vLLM, through the official client."""

import os
import signal

import pytest

from tests.bed.engines import EMBEDDING_MODEL, TEXT_MODEL, VLLM_ARGS, VLLM_ENV, vllm
from tests.deploy.test_several_models import all_ready, booted, install_unit, kept_busy, states

pytestmark = [pytest.mark.engine, pytest.mark.timeout(2400)]
BOOT_S = 900


def test_neither_drops_a_request_when_the_other_is_killed_replaced_or_restarted(head):
    import openai

    def recipe(name, model, args):
        keys = {"engine": "vllm", "entrypoint": [str(vllm()), "serve"], "env": VLLM_ENV}
        return head.recipe(name, **keys, model=model[0], model_revision=model[1], args=args)

    def chats():
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = client.chat.completions.create(
            model=TEXT_MODEL[0], messages=question, temperature=0, max_tokens=10, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    def embeds(model):
        texts = ["A cat sleeps.", "The kitten is napping.", "Interest rates rose."]
        cat, kitten, rates = (each.embedding for each in client.embeddings.create(model=model, input=texts).data)
        assert sum(map(float.__mul__, cat, kitten)) > 0.3 + sum(map(float.__mul__, cat, rates))

    client = openai.OpenAI(base_url=f"{head.url}/v1", api_key="unused", max_retries=0)
    embedding = recipe("embedding", EMBEDDING_MODEL, ["--enforce-eager", "--kv-cache-memory-bytes", "64M"])
    install_unit(head, recipe("chat", TEXT_MODEL, VLLM_ARGS))
    with booted(head, *install_unit(head, embedding, "--name=embed")):
        all_ready(head, "default", "embed", within_s=BOOT_S)
        assert [model.id for model in client.models.list()] == [TEXT_MODEL[0], EMBEDDING_MODEL[0]]

        with kept_busy(lambda: embeds(EMBEDDING_MODEL[0]), pause_s=1):
            os.kill(head.stored()["pids"][0], signal.SIGKILL)
            head.wait_for(BOOT_S, phase="ready", restarts=1)
        with kept_busy(chats, pause_s=2):
            replaced = head.json("restart", "--name=embed", "--set=served_name=minilm")
        embeds("minilm")
        assert replaced["warnings"] == []
        assert states(replaced) == {"default": (TEXT_MODEL[0], "ready"), "embed": ("minilm", "ready")}
    assert head.json("status")["deployments"] == []

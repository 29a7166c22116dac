"""The real Codex, Claude Code and opencode, set up only by `connect`, with nothing but loopback to reach."""

import contextlib
import itertools
import json

import pytest

from benchmarks.agents_restart import outlive_a_restart
from sparkgap.gateway.context import CLIENT_LEFT
from tests.bed import agent_task, agents, engines
from tests.bed.head import CHECKOUT, Head
from tests.bed.repaired import seen_by, serve_repaired

pytestmark = pytest.mark.engine
ROUTES = ("/v1/responses", "/v1/messages", "/v1/chat/completions")


@pytest.fixture(scope="module", autouse=True)
def installed():
    if reason := agents.why_not():
        pytest.skip(reason)
    agents.install()


def test_each_finishes_a_task_with_tools_and_an_image_on_the_strict_standin(tmp_path):
    with agents.only_loopback(), contextlib.closing(Head(tmp_path / "head")) as head:
        engine_url = serve_repaired(head, api_key="on")
        with agents.every_agent(head, tmp_path) as working:
            for agent in working:
                agent_task.begin(agent)
            for agent in working:
                agent_task.assert_done(agent)
        seen = seen_by(engine_url)

    assert [each for each in seen if each.get("refused") or each["forged"]] == []
    prompts = {path: [] for path in ROUTES}
    for each in seen:
        if json.loads(each["raw"]).get("tools"):
            prompts[each["path"]].append(each["prompt"])
    for turns in prompts.values():
        assert len(turns) > 3
        assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(turns))
    assert "A document was left out" in prompts["/v1/messages"][-1]
    assert '{"goal":null' in prompts["/v1/responses"][-1]  # Codex ran the call in a namespace.


def test_each_finishes_although_the_engine_is_killed_in_the_middle(tmp_path):
    seconds = outlive_a_restart(tmp_path, away_s=5)
    assert min(seconds[name] for name in agents.COMMANDS) > 5


def test_each_gets_an_answer_from_real_vllm(tmp_path):
    # The agents need a context that holds their own prompts, though the template cuts those short.
    flags = ["--max-model-len", "65536", "--hf-overrides", '{"max_position_embeddings": 65536}']
    flags += ["--kv-cache-memory-bytes", "3100M", "--generation-config", str(tmp_path)]
    flags += ["--chat-template", str(CHECKOUT / "tests/bed/question.jinja")]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    engines.vllm()
    model = engines.download(*engines.TEXT_MODEL)
    # The model rambles, so a full stop ends its reply.
    ends = [json.loads((model / "vocab.json").read_text())[token] for token in ("<|im_end|>", ".")]
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0, "eos_token_id": ends}))
    with (
        agents.only_loopback(),
        engines.serving_vllm(tmp_path / "head", (str(model), ""), *flags) as head,
        agents.every_agent(head, tmp_path, by_connect=True) as working,
    ):
        for agent in working:
            agent.start("Answer this.\nQuestion: What is the capital of France?\n")
        for agent in working:
            assert "Paris" in agent.answer()
        logged = {(each["route"], each["status"]) for each in head.json("requests")["requests"]}
    logged.discard(("/v1/chat/completions", CLIENT_LEFT))  # opencode does not wait for its session's title.
    assert logged == {(route, 200) for route in ROUTES}

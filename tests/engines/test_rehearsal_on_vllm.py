"""A rehearsal with real vLLM on two hosts. A stand-in for the hub counts what is fetched of a real model."""

import json

import pytest

from tests.bed import engines, hosts
from tests.bed.standin_hub import standin_hub

pytestmark = pytest.mark.engine
# vLLM's build for the CPU has no kernel that turns weights into FP8.
FP8 = {"default": False, "args": ["--quantization", "fp8", "--dtype", "bfloat16"]}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    if reason := hosts.why_not():
        pytest.skip(reason)
    folder, files = tmp_path_factory.mktemp("rehearsal"), engines.two_rank_files()
    with hosts.Bed(folder / "bed", 2, private=[folder]) as bed, bed.on_head(), standin_hub(files) as hub:
        for host in bed.hosts:
            (host.disk / "bin/vllm").symlink_to(engines.vllm())
        head = bed.head(folder / "head")
        head.env["HF_ENDPOINT"] = hub.url

        def rehearse(*args, flags=(), status):
            hub.sent.clear()
            recipe = head.recipe(
                engine="vllm",
                model="org/model",
                required_nodes=2,
                args=[*engines.VLLM_ARGS, "--max-model-len", "16384", *flags],
                env=engines.VLLM_ENV,
                settings={"fp8": FP8},
                fallbacks=[{"settings": {"fp8": False}}],
            )
            answer = head.run("check", recipe, "--rehearse", "--json", *args, status=status)
            print(answer.stderr, answer.stdout, f"{hub.sent.total() / 1e6:.1f} MB fetched")
            assert hub.sent.total() < 20e6 < files["model.safetensors"].stat().st_size
            assert not list(folder.rglob("models--*"))
            bed.assert_nothing_runs()
            done = json.loads(answer.stdout)["rehearsal"] | {"blocks": "--no-rehearse" in answer.stdout}
            return done, {step["name"]: step["result"] for step in done["steps"]}

        yield bed, rehearse


def test_a_bad_flag_fails_it(rig):
    done, steps = rig[1](flags=["--no-such-flag"], status=1)
    assert done["result"] == "fail" and "--no-such-flag" in done["reason"] and "start" not in steps


def test_a_broken_link_fails_it(rig):
    bed, rehearse = rig
    only_ssh = ["ipproto", "tcp", "dport", "1024-65534", "prohibit"]
    hosts.run("ip", "-n", bed.hosts[0].namespace, "rule", "add", *only_ssh)
    try:
        done, steps = rehearse(status=1)
    finally:
        hosts.run("ip", "-n", bed.hosts[0].namespace, "rule", "delete", *only_ssh)
    assert (done["result"], steps["link"]) == ("fail", "fail") and "TCP from 10.77.0.1 to 10.77.0.2" in done["reason"]


def test_a_missing_kernel_fails_it_and_the_fallback_passes(rig):
    done, steps = rig[1]("--set", "fp8=true", status=1)
    assert "_C::static_scaled_fp8_quant" in done["reason"] and "has no kernel for part" in done["reason"]
    assert done["blocks"] and (done["result"], done["settings"]) == ("pass", {"fp8": False})
    passed = [name for name, result in steps.items() if result == "pass"]
    assert passed == ["checks", "engine", "link", "collectives", "model", "start", "decode", "prompt"]

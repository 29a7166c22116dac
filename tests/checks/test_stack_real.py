"""The stack probe on real releases of vLLM, SGLang, b12x and FlashInfer."""

import json
import shutil

import pytest

from sparkgap.checks.rules.stack.code import may_have
from sparkgap.node import stack_binaries, stack_scan
from sparkgap.node.stack_source import Packages
from tests.bed import engines, sglang_source, vllm_source
from tests.bed.wheels import unpacked
from tests.checks.launches import VISION, VISION_PARTS, dspark, launch, lay, probe_folder, severities

pytestmark = pytest.mark.engine
PREPARE = "b12x.moe.fused.w4a16.prepare"


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path / "home"))


def joined(folder, *others):
    return lay(folder, {"others.pth": "\n".join(map(str, others))})


def code_of(engine, folders, parts):
    packages = Packages(map(str, folders))
    return stack_scan.describe(packages, "DeepseekV41ForCausalLM", parts, [engine])["engines"][engine]


def glue(folder, name, release):
    """The fork of SGLang that calls b12x is not on PyPI, so one import of it stands in."""
    source = f"def process_weights_after_loading(layer):\n    from {PREPARE} import {name}\n"
    return lay(joined(folder, unpacked(release)), {"sglang/__init__.py": "", "sglang/srt/layers/moe.py": source})


def test_the_function_that_b12x_renamed_is_found_with_its_new_name(tmp_path, head):
    site = glue(tmp_path / "site", "prepare_w4a16_mxfp4_native_weights", "b12x==0.20.0")
    launch(tmp_path, engine="sglang")
    done = head.run("check", tmp_path / "recipe.toml", "--sparks", 2, "--site-packages", site, "--json", status=1)
    (error,) = [finding for finding in json.loads(done.stdout)["findings"] if finding["severity"] == "error"]
    assert (error["id"], "prepare_w4a16_mxfp4_native_weights" in error["message"]) == ("missing-symbol", True)
    assert "prepare_w4a16_modelopt_native_weights" in error["fix"]


def test_the_new_name_suits_one_release_of_b12x_and_has_moved_in_the_next(tmp_path):
    name, launched = "prepare_w4a16_modelopt_native_weights", launch(tmp_path, engine="sglang")
    assert probe_folder(launched, glue(tmp_path / "then", name, "b12x==0.20.0")) == ([], [])
    (finding,), _ = probe_folder(launched, glue(tmp_path / "now", name, "b12x==1.5.1"))
    assert f"b12x.moe._shared.kernels.w4a16.prepare.{name}" in finding.fix


def test_the_working_environment_of_the_test_bed_has_no_finding(tmp_path):
    launched = launch(tmp_path, args=[*engines.VLLM_ARGS, *engines.TOOL_ARGS, *dspark(5)])
    assert probe_folder(launched, engines.vllm().parents[1], config=VISION, parts=VISION_PARTS) == ([], [])


def test_vllm_lacks_no_name_of_the_libraries_it_came_out_with_and_no_flag_is_overlooked():
    folders = vllm_source.installed()[0], unpacked("flashinfer-python==0.7.6.post1"), unpacked("b12x==1.5.1")
    engine = code_of("vllm", folders, VISION_PARTS)
    assert (engine["missing_names"], engine["model"]["absent_parts"], engine["model"]["known"]) == ([], [], True)

    process = vllm_source.VllmProcess()
    try:
        flags = process.call("tests.checks.vllm_flags:of_serve")
    finally:
        process.close()
    assert len(flags) > 300
    assert overlooked(flags, engine["flags"]) == []


def overlooked(flags, seen):
    return [flag for flag in flags if flag.startswith("--") and not may_have(seen, flag.replace("_", "-"))]


def test_no_flag_of_sglang_is_overlooked_and_it_has_no_b12x_backend():
    engine = code_of("sglang", [sglang_source.source()], [])
    assert engine["model"]["known"]
    assert overlooked([*sglang_source.flags(), "--model-type"], engine["flags"]) == []
    assert set(engine["backends"]["moerunnerbackend"]) == set(sglang_source.flags()["--moe-runner-backend"]["choices"])
    assert "b12x" not in engine["backends"]["moerunnerbackend"]


def test_a_vllm_from_before_the_vision_model_has_no_aligner_and_refuses_five_drafts(tmp_path):
    old, launched = unpacked("vllm==0.28.0"), launch(tmp_path, args=dspark(5))
    findings, _ = probe_folder(launched, old, config=VISION, parts=VISION_PARTS)
    assert severities(findings) == {"engine-older-than-model": "error", "draft-length-refused": "warning"}
    assert {"sm_90a", "sm_120", "sm_120f", "compute_80"} <= set(stack_binaries.gpu_targets(old.glob("vllm/*.so")))


def test_new_python_over_an_old_compiled_router_is_refused(tmp_path):
    lay(site := tmp_path / "site", {"vllm/__init__.py": ""})
    shutil.copy(vllm_source.installed()[0] / "vllm/_custom_ops.py", site / "vllm")
    (site / "vllm/_moe_C.abi3.so").symlink_to(*unpacked("vllm==0.28.0").glob("vllm/_moe_C*.so"))
    findings, _ = probe_folder(launch(tmp_path), site, config=VISION)
    (error,) = [finding for finding in findings if finding.severity == "error"]
    assert "topk_softplus_sqrt 12 arguments, and its compiled kernel takes 10" in error.message

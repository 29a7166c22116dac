"""The stack probe's rules and cache, on made-up engines. `test_stack_real.py` reads real ones."""

import asyncio
import os
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.checks.rules import stack
from sparkgap.checks.rules.stack.context import StackContext, stack_rule
from sparkgap.cluster.node import HEAD, connect
from sparkgap.core.errors import UsageError
from sparkgap.deploy.survey import survey_nodes
from sparkgap.node import stack_binaries, stack_scan
from sparkgap.node.stack import ImageBuild, Probe
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment
from tests.bed import containers
from tests.checks.launches import VISION, VISION_PARTS, contents, dspark, launch, lay, probe_folder, severities, spec

FLAGS = "host port served-model-name trust-remote-code tensor-parallel-size pipeline-parallel-size nnodes node-rank"
FLAGS += " master-addr master-port distributed-executor-backend speculative-config hf-overrides moe-backend"
FLAGS += " uds enable-prompt-tokens-details"
MODEL = "vllm/models/deepseek_v4/model.py"
WRAPPER = "class DeepseekV4ForConditionalGeneration(nn.Module, SupportsMultiModal{}):\n    vision = aligner = 1"
ENGINE = {
    "vllm/__init__.py": "raise SystemExit('the probe must not import the engine')",
    "vllm/arg_utils.py": f"{[f'--{flag}' for flag in FLAGS.split()]}\nclass Args:\n    enable_lora: bool\n"
    'MoEBackend = Literal[\n    "auto",\n    "b12x",\n]\n',
    "vllm/models/deepseek_v4/__init__.py": "from .model import *\nfrom .vl import *",
    MODEL: "class DeepseekV4ForCausalLM(nn.Module):\n    layers = embed = 1",
    "vllm/models/deepseek_v4/vl.py": WRAPPER.format(", SupportsEagle3"),
    "vllm-0.30.0.dist-info/METADATA": "Requires-Dist: b12x==1.0.0; extra == 'b12x'",
    "b12x/__init__.py": "def prepare_new_weights(): ...",
}
TEXT_ONLY = {"vllm/models/deepseek_v4/vl.py": ""}
STALE = {"vllm/moe.py": "def load():\n    from b12x import prepare_old_weights"}


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path / "home"))


@pytest.fixture
def judged(tmp_path):
    def judged(files=None, config=VISION, **keys):
        folder = lay(tmp_path / "site", ENGINE | (files or {}))
        return probe_folder(launch(tmp_path, **keys), folder, config=config, parts=VISION_PARTS)[0]

    return judged


def fat_binary(*targets):
    entries = b""
    for target in targets:
        flags = {"a": 0x1108011, "f": 0x1208011}.get(target[-1], 0x1008011)
        entries += struct.pack("<HHIQ12xI8xQ", 2, 257, 64, 8, int(target.rstrip("af")), flags).ljust(72, b"\0")
    return b"\x7fELF" + stack_binaries.FAT_BINARY + len(entries).to_bytes(8, "little") + entries


def test_an_engine_that_fits_gives_no_finding(judged):
    args = [*dspark(5), "--no-enable-lora", "--enable_lora", "--moe-back=b12x", "--hf-overrides.a", "-1", "-O3"]
    assert judged({"vllm/_C.so": fat_binary("90a", "120f")}, args=args) == []


def test_an_image_from_before_the_vision_tower_is_refused(judged):
    (finding,) = judged(TEXT_ONLY)
    assert (finding.id, finding.severity) == ("engine-older-than-model", "error")
    assert finding.message.endswith("aligner, vision.")


def test_a_plugin_may_bring_what_the_engine_lacks(judged):
    plugin = {"extra-1.dist-info/entry_points.txt": "[vllm.general_plugins]\nv = extra:register"}
    plugin["extra/__init__.py"] = "register('DeepseekV4ForCausalLM', vision, aligner, '--extra-flag')"
    assert judged(TEXT_ONLY | plugin, args=["--extra-flag"]) == []


@pytest.mark.parametrize(("name", "severity"), [("DeepseekV41ForCausalLM", "error"), ("OtherForCausalLM", "warning")])
def test_an_unknown_model_is_an_error_only_where_the_engine_has_no_fallback(judged, name, severity):
    assert severities(judged(config={"architectures": [name]})) == {"model-unknown-to-engine": severity}


def test_a_vision_wrapper_without_the_drafters_interface_is_refused_only_with_drafts(judged):
    bare = {"vllm/models/deepseek_v4/vl.py": WRAPPER.format("")}
    assert severities(judged(bare, args=dspark(3))) == {"engine-cannot-draft": "error"}
    assert judged(bare) == []


def test_a_build_that_wants_a_whole_block_of_drafts_is_known(judged):
    rule = {"vllm/config/speculative.py": "'Use num_speculative_tokens=dspark_block_size or larger'"}
    assert severities(judged(rule, args=dspark(3))) == {"draft-length-refused": "warning"}
    assert judged(rule, args=dspark(5)) == []


def test_python_that_adapts_to_an_old_kernel_is_let_be(judged):
    kernel, new = {"vllm/_moe_C.so": b"\0op(Tensor! a, int[2] b=[1, 2], *, Tensor(a!) c) -> ()\0"}, "op(a, b, c, d=1)"
    assert severities(judged(kernel | {"vllm/_custom_ops.py": f"torch.ops._moe_C.{new}"})) == {
        "operator-mismatch": "warning"
    }
    assert judged(kernel | {"vllm/_custom_ops.py": f"torch.ops._moe_C.{new} if x else torch.ops._moe_C.op(a)"}) == []


def test_an_old_flashinfer_is_named_for_a_model_with_images(judged):
    old = {"flashinfer/__init__.py": "", "flashinfer_python-0.6.18.dist-info/METADATA": ""}
    assert severities(judged(old)) == {"flashinfer-too-old": "warning"}
    assert judged(old, config=VISION | {"vision_n_layers": 0}) == []


def test_an_unknown_flag_and_an_unlisted_backend_are_named(judged):
    flag, backend = judged(args=["--enable-lorra", "--moe-backend", "nosuch"])
    assert (flag.id, flag.severity, flag.fix) == ("unknown-flag", "error", "did you mean --enable-lora?")
    assert (backend.id, backend.severity) == ("unknown-backend", "warning")


def test_nothing_is_called_unknown_where_the_parser_was_not_seen(judged):
    assert judged({"vllm/arg_utils.py": ""}, config={"architectures": ["DeepseekV41ForCausalLM"]}, args=["--x"]) == []


@pytest.mark.parametrize(
    ("targets", "severity"),
    [(["120a"], "error"), (["120", "120a"], "warning"), (["90"], "warning"), (["120a", "121a"], None)],
)
def test_kernels_for_sm_120a_do_not_serve_a_spark(judged, targets, severity):
    assert severities(judged({"vllm/_C.abi3.so": fat_binary(*targets)})).get("image-not-for-this-gpu") == severity


@given(st.binary(max_size=200))
def test_a_damaged_binary_is_read_without_an_error(tmp_path_factory, tail):
    path = tmp_path_factory.getbasetemp() / "damaged.so"
    path.write_bytes(fat_binary("121a") + stack_binaries.FAT_BINARY + tail + b") -> ")
    assert "sm_121a" in stack_binaries.gpu_targets([path, path.with_name("absent.so")])
    assert all(count > 0 for count in stack_binaries.operators([path]).values())


def test_a_library_at_the_engines_own_pin_is_trusted(judged):
    assert severities(judged(STALE)) == {"missing-symbol": "error"}
    assert judged(STALE | {"b12x-1.0.0.dist-info/METADATA": ""}) == []


@pytest.mark.parametrize(("version", "severity"), [("0.30.0", "error"), ("0.36.0", None), ("0.37.1", "warning")])
def test_the_plugin_is_refused_on_an_older_vllm_and_let_onto_a_later_one(tmp_path, version, severity):
    files = {name.replace("vllm-0.30.0", f"vllm-{version}"): text for name, text in ENGINE.items()}
    found, *_ = probe_folder(
        launch(tmp_path, plugin=True), lay(tmp_path / "site", files), config=VISION, parts=VISION_PARTS
    )
    assert severities(found).get("plugin-needs-other-vllm") == severity


@pytest.mark.parametrize(("version", "found"), [("0.5.19", ["cancel-ignored"]), ("1.0.1", []), ("0.0.0.dev1", [])])
def test_an_sglang_that_ignores_cancels_is_named(judged, version, found):
    files = {"sglang/__init__.py": "", f"sglang-{version}.dist-info/METADATA": ""}
    assert [finding.id for finding in judged(files, engine="sglang")] == found


def test_a_folder_with_no_engine_is_not_called_sound(tmp_path):
    findings, (unchecked,) = probe_folder(launch(tmp_path), tmp_path)
    assert (findings, "no vllm package was found" in unchecked) == ([], True)
    with pytest.raises(UsageError, match="No such file"):
        probe_folder(launch(tmp_path), tmp_path / "absent")


def of_image(tmp_path, processor="aarch64", drivers=("580.142",) * 2, env=None, **variables):
    probe = Probe(node_processor="aarch64", image=ImageBuild(processor=processor, variables=variables))
    ctx = StackContext(*launch(tmp_path, docker_image="a/b:1", env=env or {}), probe, {}, "", drivers)
    return list(stack_rule.run("vllm", ctx))


def test_an_image_for_rtx_cards_on_x86_shows_both_gaps(tmp_path):
    found = of_image(tmp_path, "x86_64", TORCH_CUDA_ARCH_LIST="12.0a")
    assert severities(found) == {"image-not-for-this-processor": "error", "compiles-for-another-gpu": "warning"}
    assert of_image(tmp_path, TORCH_CUDA_ARCH_LIST="12.0a;12.1a", CUDA_VERSION="13.0.2") == []
    assert of_image(tmp_path, env={"CUTE_DSL_ARCH": "sm_121a"}, CUTE_DSL_ARCH="sm_120a") == []


def test_a_driver_behind_the_images_cuda_is_named_with_its_node(tmp_path):
    (finding,) = of_image(tmp_path, drivers=["595.84", "580.142"], CUDA_VERSION="13.2.0")
    assert (finding.id, finding.severity) == ("image-needs-newer-driver", "warning")
    assert "worker spark-2 has 580.142" in finding.message


@pytest.mark.parametrize(
    ("programs", "cubin", "keys", "severity"),
    [
        (["cuda/bin/nvcc", "bin/ninja"], False, {"plugin": True}, None),
        (["bin/nvcc"], True, {"plugin": True}, None),
        (["bin/nvcc"], False, {"plugin": True}, "error"),
        (["bin/ninja"], True, {"plugin": True}, "error"),
        (["bin/ninja"], True, {}, "warning"),
    ],
)
def test_v41_on_vllm_needs_compilers_in_its_image(tmp_path, monkeypatch, programs, cubin, keys, severity):
    for program in ["bin/vllm", *programs]:
        lay(tmp_path, {program: f"#!{sys.executable}\n"}).joinpath(program).chmod(0o755)
    site = lay(tmp_path / "site", ENGINE | ({"flashinfer_cubin/__init__.py": ""} if cubin else {}))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin")
    monkeypatch.setenv("CUDA_HOME", f"{tmp_path}/cuda")
    seen = stack_scan.answer("", [], "vllm", program="vllm", env={"PYTHONPATH": str(site)})
    probe = Probe("aarch64", ImageBuild("aarch64", {}), seen)
    launched = launch(tmp_path, docker_image="a/b:1", **keys)
    for model_type, expected in (("deepseek_v41", severity), ("deepseek_v4", None)):
        found = stack_rule.run("vllm", StackContext(*launched, probe, {"model_type": model_type}, ""))
        assert severities(found).get("kernel-compiler-missing") == expected


def on_this_machine(folder, cached_only=False, **keys):
    async def probe():
        async with connect([HEAD]) as nodes:
            found = await survey_nodes(spec(folder, required_nodes=1, **keys), Deployment(), nodes, dry=True)
            plan = make_plan(found)
            return await stack.findings(found, plan, nodes, contents(VISION, ["aligner"]), cached_only=cached_only)

    findings, unchecked = asyncio.run(probe())
    return severities(findings), unchecked


def test_an_environment_is_probed_once_and_again_when_it_changes(tmp_path):
    site = lay(tmp_path / "site", ENGINE | STALE)
    lay(tmp_path, {"bin/vllm": f"#!{sys.executable}\n"}).joinpath("bin/vllm").chmod(0o755)
    keys = {"env": {"PATH": f"{tmp_path}/bin", "PYTHONPATH": str(site)}}
    assert "dry run" in on_this_machine(tmp_path, cached_only=True, **keys)[1][0]
    assert not (tmp_path / "home").exists()

    # Only a launch that turns b12x on is sure to reach the import.
    assert on_this_machine(tmp_path, **keys) == ({"missing-symbol": "warning"}, [])
    keys["args"] = ["--moe-backend", "b12x"]
    assert on_this_machine(tmp_path, cached_only=True, **keys) == ({"missing-symbol": "error"}, [])
    (site / "vllm/moe.py").write_text("")
    assert on_this_machine(tmp_path, **keys) == ({}, [])
    lay(site, {"installed.py": ""})
    assert "dry run" in on_this_machine(tmp_path, cached_only=True, **keys)[1][0]


def test_up_stops_at_what_the_probe_finds_and_starts_nothing(tmp_path, head):
    lay(tmp_path, {"bin/vllm": f"#!{sys.executable}\n"}).joinpath("bin/vllm").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin", "PYTHONPATH": str(lay(tmp_path / "site", ENGINE | STALE))}
    spec(tmp_path, required_nodes=1, env=env, args=["--moe-backend", "b12x"])
    assert "it may now be prepare_new_weights" in head.run("up", tmp_path / "recipe.toml", status=1).stderr
    assert not (head.state / "launches").exists()


@pytest.fixture
def store(monkeypatch):
    if reason := containers.why_not():
        pytest.skip(reason)
    with containers.podman_store() as env:
        for name, value in (env | {"SPARKGAP_CONTAINER_RUNTIME": "podman"}).items():
            monkeypatch.setenv(name, value)
        yield env


def build_image(folder, name, files):
    lay(folder / "root", files | {"../bin/vllm": "#!/usr/bin/python3\n"}).joinpath("../bin/vllm").chmod(0o755)
    steps = [f"FROM {containers.IMAGE}", "COPY root /site", "COPY bin /usr/bin", "ENV PYTHONPATH=/site"]
    lay(folder, {"Containerfile": "\n".join(steps)})
    subprocess.run(["podman", "build", "--quiet", "--pull=never", "-t", name, folder], check=True, capture_output=True)


@pytest.mark.engine
def test_a_real_image_is_probed_inside_and_remembered_by_its_id(tmp_path, store):
    build_image(tmp_path / "old", image := "localhost/engine:1", ENGINE | TEXT_ONLY)
    refused = ({"engine-older-than-model": "error"}, [])
    assert on_this_machine(tmp_path, docker_image=image) == refused
    assert on_this_machine(tmp_path, docker_image=image, cached_only=True) == refused
    mounted = on_this_machine(tmp_path, docker_image=image, container_options=["--volume", "/patch:/site/vllm"])
    assert mounted == ({"engine-older-than-model": "warning"}, [])

    # The engine is found by the image's own path, which the plugin's must not hide.
    assert on_this_machine(tmp_path, docker_image=image, plugin=True)[0]["engine-older-than-model"] == "error"

    # The same tag, moved to an image with no engine.
    subprocess.run(["podman", "tag", containers.IMAGE, image], check=True)
    assert on_this_machine(tmp_path, docker_image=image)[0] == {"entry-point-missing": "error"}

    other = "arm64" if os.uname().machine == "x86_64" else "amd64"
    empty = subprocess.run(["tar", "-c", "-C", tmp_path, "recipe.toml"], capture_output=True, check=True).stdout
    subprocess.run(["podman", "import", "--arch", other, "-", image], input=empty, capture_output=True, check=True)
    assert list(on_this_machine(tmp_path, docker_image=image)[0]) == ["image-not-for-this-processor"]
    subprocess.run(["podman", "import", "-", image], input=empty, capture_output=True, check=True)
    findings, (unchecked,) = on_this_machine(tmp_path, docker_image=image)
    assert (findings, "python3" in unchecked, containers.names(store)) == ({}, True, [])

"""The plugin inside vLLM 0.36.0's real Python code, on a stand-in for a GPU. The oracle is stock vLLM."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from sparkgap_vllm.synthetic import SIX_LAYERS, Form, files
from sparkgap_vllm.synthetic.sizes import VISION
from tests.bed.vllm_source import Refused
from tests.plugin import checkpoints
from tests.plugin.checkpoints import with_plugin
from tests.plugin.ranks import DSPARK, TABLES_ON_DEVICE, TOLERANCE, each_worker, error

pytestmark = pytest.mark.engine


@each_worker
def test_every_kind_of_layer_equals_the_unsplit_decoded_one(described, worker):
    found, exact = described[worker]["outputs"], described["stock"]["outputs"]
    errors = {name: error(found[name], exact[name]) for name in exact}
    assert len(errors) > 20 and all(value < TOLERANCE for value in errors.values()), errors


def test_native_weights_load_as_stock_vllm_loads_them(ranks, models):
    native = models / "native"
    stock = ranks.one("loading:parameters", [native, *TABLES_ON_DEVICE, *DSPARK])
    in_memory = ranks.one(
        "loading:parameters", [*with_plugin(native, engram_in_memory=True), *TABLES_ON_DEVICE, *DSPARK]
    )
    on_disk = ranks.one("loading:parameters", [*with_plugin(native), *DSPARK])
    assert in_memory == stock
    assert on_disk == {name: value for name, value in stock.items() if "engram.embed" not in name} != stock

    mixed = ranks.one("loading:parameters", [*with_plugin(models / "experts"), *DSPARK])
    left_native = {name: value for name, value in on_disk.items() if "routed" not in name or "drafter" in name}
    assert mixed == left_native != on_disk


def test_pack_of_experts_only_computes_its_experts(ranks, models):
    exact = ranks.one("loading:routed_experts", [models / "decoded", *TABLES_ON_DEVICE])
    assert (
        error(ranks.one("loading:routed_experts", with_plugin(models / "experts")).float(), exact.float()) < TOLERANCE
    )


def test_every_tensor_of_the_published_packs_has_a_destination(ranks, tmp_path):
    packs, vision = [], VISION | {"num_hidden_layers": 32}
    checkpoints.write_sparse_tables(tmp_path / "engram", checkpoints.FULL_SIZE)
    for process, pack in enumerate(["exl3-2.9bpw-39shard", "exl3-2.9bpw-43shard"]):
        files.write_description(model := tmp_path / pack, checkpoints.FULL_SIZE, Form.EXL3, vision=vision)
        packs.append(checkpoints.write_sparse(model / "all.safetensors", checkpoints.inventory(pack)))
        ranks.begin(process, "loading:tensors_used", [*with_plugin(model, engram=tmp_path / "engram"), *DSPARK])
    for offsets, used in zip(packs, ranks.both_results(), strict=True):
        unused = [name for name, offset in offsets.items() if offset not in used]
        # A codebook's marker says all that it has to say by its name.
        assert len(offsets) == 192_495 and unused == [name for name in offsets if name.endswith(".mul1")]


def test_loading_real_widths_takes_under_two_gib_and_leaves_no_page_cache(ranks, tmp_path):
    files.write_description(model := tmp_path / "model", SIX_LAYERS, Form.EXL3)
    checkpoints.write_sparse_tables(tmp_path / "engram", SIX_LAYERS)
    for file, tensors in checkpoints.generated_headers(SIX_LAYERS, Form.EXL3).items():
        checkpoints.write_sparse(model / file, tensors)
    above_idle = ranks.one("loading:memory_above_idle", with_plugin(model, engram=tmp_path / "engram"))
    cached = sum(map(checkpoints.cached_bytes, model.glob("*.safetensors")))
    print(f"{above_idle / 2**30:.2f} GiB above idle, {cached / 2**20:.1f} MiB cached")
    assert above_idle < 2 * 2**30 and cached < 2**22


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--load-format", "dummy", "--model-loader-extra-config", "{}"], "Add `--load-format sparkgap`"),
        (["--model-loader-extra-config", "{}"], "lacks the Engram table layers.1.engram.embed.weight"),
        (["--model-loader-extra-config", '{"engrams": "/x"}'], 'Its keys are "engram"'),
        (["--model-loader-extra-config", '{"engram": "/absent"}'], "/absent is not a folder with safetensors"),
        (["--enable-lora"], "does not support --enable-lora with EXL3"),
        (["--hf-overrides", '{"q_lora_rank": 256}'], "wq_a is 256 x 128 .* asks for 256 x 256"),
        (["--hf-overrides", '{"num_hidden_layers": 7}'], "lacks layers.6.attn.wq_a"),
        (["--hf-overrides", '{"n_routed_experts": 16}'], r"lacks layers.0.ffn.experts.8.w1.trellis"),
    ],
)
def test_wrong_launch_is_refused_with_the_fix(ranks, exl3, flags, complaint):
    with pytest.raises(Refused, match=f"sparkgap: .*{complaint}"):
        ranks.one("loading:load", [*exl3, *flags])


def test_rank_count_that_cannot_work_is_refused_before_anything_is_built(ranks, exl3):
    with pytest.raises(Refused, match=r"4 ranks cannot share an expert's width \(256\).* would work: 1, 2\."):
        ranks.processes[0].call("tests.plugin.inside.loading:check_only", exl3, 4)


def test_checkpoint_that_lacks_a_plain_tensor_is_refused(ranks, models, tmp_path):
    shutil.copytree(models / "exl3", copy := tmp_path / "copy")
    shard = copy / json.loads((copy / files.INDEX).read_text())["weight_map"]["norm.weight"]
    save_file({name: tensor.clone() for name, tensor in load_file(shard).items() if name != "norm.weight"}, shard)
    with pytest.raises(Refused, match=r"nothing for 1 of the model's parameters, such as .*model\.norm\.weight"):
        ranks.one("loading:load", with_plugin(copy, engram=models / "engram"))


def test_pack_without_the_routers_biases_for_images_serves_only_text(ranks, models, tmp_path):
    shutil.copytree(models / "exl3", copy := tmp_path / "copy")
    for shard in copy.glob("*.safetensors"):
        save_file({name: tensor.clone() for name, tensor in load_file(shard).items() if "bias_vl" not in name}, shard)
    argv = [*with_plugin(copy, engram=models / "engram"), *DSPARK]
    with pytest.raises(Refused, match=r"lacks 6 of the biases .*ffn\.gate\.bias_vl\. Add --language-model-only"):
        ranks.processes[0].call("tests.plugin.inside.loading:check_only", argv, 1)
    biases = ranks.one("loading:biases_for_images", [*argv, "--language-model-only"])
    assert len(biases) == 9 and not any(bias.any() for bias in biases)

"""DeepSeek-V4.1 or its drafter: its own names, native layers beside EXL3 ones, and Engram on disk."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config

from sparkgap_vllm.adapter import contract, log
from sparkgap_vllm.adapter.family import Family
from sparkgap_vllm.adapter.options import Options
from sparkgap_vllm.adapter.quantization import Exl3Config
from sparkgap_vllm.adapter.v41 import cache, in_place, names, rebinding, staging, tail_skip
from sparkgap_vllm.checkpoint import shards
from sparkgap_vllm.engram import tables
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import Kernel

if TYPE_CHECKING:
    from sparkgap_vllm.adapter.v41.fused.layer import FusedLayer

DRAFTER, DRAFTER_PREFIX = "DSparkV41DraftModel", "mtp."


class V41(Family):
    is_known = True

    def __init__(self, vllm_config: Any, model_config: Any, options: Options) -> None:
        self._config, self._is_exl3 = model_config.hf_config, isinstance(vllm_config.quant_config, Exl3Config)
        # Only vLLM's own router reports its choices.
        self._fuses = options.fused_decode and not vllm_config.aux_output_config.enable_return_routed_experts
        self._context = vllm_config.model_config.max_model_len
        self._is_drafter = is_drafter = DRAFTER in model_config.architectures
        if options.fit_cache:
            cache.check_fixed(vllm_config)
        stored = shards.checkpoint_in(Path(model_config.model), DRAFTER_PREFIX if is_drafter else "")
        own = {n: t for n, t in stored.items() if n.startswith(DRAFTER_PREFIX) == is_drafter and not tables.is_table(n)}
        engram = options.engram
        self._on_disk: Sequence[tables.Table | tables.RepackedTable] = []
        if not is_drafter and engram and tables.is_repacked(engram):
            if options.engram_in_memory:
                raise Refusal(f'{engram} has repacked tables, and "engram_in_memory" needs the original shards.')
            self._on_disk = tables.find_repacked(engram, self._config)
        elif not is_drafter:
            found = tables.find(
                shards.tensors_in(engram) if engram else stored, engram or Path(model_config.model), self._config
            )
            if options.engram_in_memory:
                own |= {name: tensor for table in found for name, tensor in table.tensors.items()}
            else:
                self._on_disk = found
        super().__init__(own, options)
        if self._is_exl3:
            names.check_ranks(self.pack, self._config, vllm_config.parallel_config.tensor_parallel_size)
        if (lacking := list(self.supplied_tensors())) and _takes_images(vllm_config.model_config):
            raise Refusal(
                f"the checkpoint lacks {len(lacking)} of the biases that route an image's tokens, such as "
                f"{lacking[0]}. Add --language-model-only to serve text, or use a pack that has them."
            )

    def building(self) -> AbstractContextManager[None]:
        return rebinding.layers(exl3=self._is_exl3, engram_on_disk=bool(self._on_disk))

    def kernels(self, model: Any) -> set[Kernel]:
        self._fused = _fused_layers(model) if self._fuses else []
        return {kernel for layer in self._fused for kernel in layer.kernels()}

    def compile_stock_kernels(self) -> None:
        if contract.is_tested() and not self._is_drafter:  # This is only a saving, so no other release is refused.
            contract.require(contract.STOCK_KERNELS)

            from sparkgap_vllm.adapter.v41 import stock_kernels

            stock_kernels.compile_mhc()
            stock_kernels.skip_unused_routers()

    def built(self, model: Any) -> None:
        for layer in self._fused:
            layer.install()
        if not self._is_drafter:
            rebinding.check_took_effect(model, self._context, exl3=self._is_exl3, engram_on_disk=bool(self._on_disk))
        if self._on_disk:
            model.engram_rows = staging.attach(model.language_model.model, self._on_disk, self.options)
            rebinding.stage_each_step(model, model.engram_rows)
        if self.options.tail_skip and not self._is_drafter:
            tail_skip.skip_for_text(model)
        if self.options.in_place and not self._is_drafter:
            in_place.install(model.language_model.model)

    def supplied_tensors(self) -> dict[str, torch.Tensor]:
        """vLLM makes each router's bias for images even to serve only text, which never uses it."""
        if not getattr(self._config, "vision_n_layers", 0):
            return {}
        tensors = self.pack.tensors
        routers = (name.removesuffix(".weight") for name in tensors if name.endswith(".ffn.gate.weight"))
        lacking = (router for router in routers if f"{router}.bias_vl" not in tensors)
        return {
            f"{router}.bias_vl": torch.zeros(tensors[f"{router}.weight"].shape[0], dtype=torch.float32, device="cpu")
            for router in lacking
        }

    def add_mapper(self, mapper: Any) -> None:
        """`names` knows them all, and mapping 47,000 matrices would take seconds."""

    def other_method(self, layer: Any, prefix: str, matrices: Sequence[str]) -> Any:
        if packed := next(filter(self.pack.is_exl3, matrices), None):
            raise Refusal(f"{packed} shares a layer with a native matrix. A layer must be wholly EXL3 or not at all.")
        if f"{matrices[0]}.scale" in self.pack.tensors:
            native = DeepseekV4FP8Config(weight_block_size=Exl3Config.weight_block_size)
            return native.get_quant_method(layer, prefix)
        if not any(map(self.pack.is_plain, matrices)):
            raise Refusal(f"the checkpoint lacks {matrices[0]}. Use a complete one; DSpark needs its `mtp` tensors.")
        return super().other_method(layer, prefix, matrices)

    def matrices_of(self, prefix: str) -> list[str]:
        return names.matrices_of(prefix, self.pack, self._config)

    def experts_of(self, layer: Any, prefix: str) -> list[list[str]]:
        return names.experts_of(prefix, layer.moe_config.num_logical_experts, self._config)


def _fused_layers(model: Any) -> Sequence["FusedLayer"]:
    """They stand in for a pass of vLLM's, which another release could change without changing a name."""
    if not contract.is_tested():
        log.warning("sparkgap: fused_decode is off, since it needs vLLM %s.", contract.TESTED)
        return []
    contract.require(contract.FUSED_DECODE)

    from sparkgap_vllm.adapter.v41.fused.layer import FusedLayer

    layers = FusedLayer.of(model)
    log.info("sparkgap: %d layers decode with fused kernels.", len(layers))
    return layers


def _takes_images(model_config: Any) -> bool:
    return bool(model_config.multimodal_config and model_config.multimodal_config.get_limit_per_prompt("image"))

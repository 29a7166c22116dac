"""EXL3 as a quantization method of vLLM."""

from typing import TYPE_CHECKING, Any, Self

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from sparkgap_vllm.adapter import LOAD_FORMAT, version
from sparkgap_vllm.errors import Refusal

if TYPE_CHECKING:
    from sparkgap_vllm.checkpoint.pack import Pack

MODEL_TYPE = "deepseek_v41"


class Exl3Config(QuantizationConfig):
    # vLLM names the scales of the matrices that a pack leaves in native FP8 by this.
    weight_block_size = [32, 32]
    # The loader sets it while it builds a model.
    pack: "Pack | None" = None

    @classmethod
    def get_name(cls) -> str:
        """Not `exl3`, which would take other models away from a plugin that can run them."""
        return "sparkgap_exl3"

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        ours = getattr(hf_config, "model_type", None) == MODEL_TYPE or user_quant == cls.get_name()
        return cls.get_name() if ours and hf_quant_cfg.get("quant_method") == "exl3" else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        version.require_supported()
        return cls()

    @classmethod
    def get_min_capability(cls) -> int:
        return 90

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from sparkgap_vllm.adapter import methods

        if self.pack is None:
            raise Refusal(f"EXL3 weights need the plugin's loader. Add `--load-format {LOAD_FORMAT}`.")
        return methods.choose(self.pack, layer, prefix)

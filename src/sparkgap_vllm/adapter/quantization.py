"""EXL3 as a quantization method of vLLM."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from sparkgap_vllm.adapter import LOAD_FORMAT
from sparkgap_vllm.errors import Refusal

if TYPE_CHECKING:
    from sparkgap_vllm.adapter.family import Family

MODEL_TYPE = "deepseek_v41"


class Exl3Config(QuantizationConfig):
    # DeepSeek-V4.1 names the scales of the matrices that a pack leaves in native FP8 by this.
    weight_block_size = [32, 32]
    # It is kept on the class, because some drafters make a config of their own while they are built.
    _family: ClassVar["Family | None"] = None

    @classmethod
    @contextmanager
    def answering_for(cls, family: "Family") -> Iterator[None]:
        """Surrounds the building of a model, whose layers ask this class for their methods."""
        cls._family = family
        try:
            yield
        finally:
            cls._family = None

    @classmethod
    def get_name(cls) -> str:
        """Not `exl3`, which another plugin may have registered."""
        return "sparkgap_exl3"

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Takes every EXL3 checkpoint, but leaves other models than V4.1 to another plugin unless it is asked."""
        is_v41 = getattr(hf_config, "model_type", None) == MODEL_TYPE
        ours = is_v41 or user_quant == cls.get_name() or "exl3" not in QUANTIZATION_METHODS
        return cls.get_name() if ours and hf_quant_cfg.get("quant_method") == "exl3" else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    @classmethod
    def get_min_capability(cls) -> int:
        return 90

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        """Only BF16 works. The loader refuses the others, with the flag that vLLM's own refusal would not name."""
        return [torch.bfloat16, torch.float16, torch.float32]

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        if self._family:
            self._family.add_mapper(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if self._family:
            self._family.fused.update(self.packed_modules_mapping)
            return self._family.method_for(layer, prefix)
        if isinstance(layer, LinearBase):
            raise Refusal(f"EXL3 weights need the plugin's loader. Add `--load-format {LOAD_FORMAT}`.")
        return None  # Attention asks again once the model is loaded.

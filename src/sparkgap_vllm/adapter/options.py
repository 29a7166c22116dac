"""What the loader is told by `--model-loader-extra-config`, and which of vLLM's own options it cannot serve."""

from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel, Field, ValidationError, field_validator

from sparkgap_vllm.adapter import LOAD_FORMAT
from sparkgap_vllm.adapter.quantization import MODEL_TYPE, Exl3Config
from sparkgap_vllm.errors import Refusal

# Architectures and model types whose experts ExLlamaV3 1.7.4 divides by 128, so that they fit its FP16 activations.
RESCALED = {"LagunaForCausalLM", "MiMoV2ForCausalLM", "mistral4"}


class Options(BaseModel, frozen=True, strict=True, extra="forbid"):
    engram: Path | None = None
    engram_in_memory: bool = False
    engram_overlap: bool = True
    engram_cache_mib: int = Field(0, ge=0, le=2**16)
    engram_threads: int = Field(4, ge=1, le=16)
    fit_cache: bool = False
    unpack_dense: bool = False
    fused_decode: bool = False
    tail_skip: bool = False
    in_place: bool = False
    full_steps: bool = False
    bulk_load: bool = False

    @classmethod
    def parse(cls, given: object) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first, keys = error.errors()[0], ", ".join(f'"{key}"' for key in cls.model_fields)
            cause = ": ".join(map(str, [*first["loc"], first["msg"]]))
            raise Refusal(f"--model-loader-extra-config cannot be {given!r} ({cause}). Its keys are {keys}.") from None

    @field_validator("engram", mode="before")
    @classmethod
    def _folder(cls, text: object) -> Path | None:
        if not isinstance(text, str):
            raise ValueError("it should be a folder")
        return Path(text.strip()).expanduser() if text.strip() else None


def check_served(vllm_config: Any, model_config: Any) -> None:
    parallel, is_exl3 = vllm_config.parallel_config, isinstance(vllm_config.quant_config, Exl3Config)
    if model_config.hf_config.model_type != MODEL_TYPE and model_config.runner_type != "draft":
        _check_other_model(model_config, vllm_config.load_config.model_loader_extra_config)
    if is_exl3 and model_config.dtype != torch.bfloat16:
        raise Refusal(f"the EXL3 kernels take BF16 activations, not {model_config.dtype}. Add --dtype bfloat16.")
    unserved = {
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--engram-config with a peer group": getattr(vllm_config.engram_config, "peer_group_size", 0),
        "--enable-expert-parallel with EXL3": is_exl3 and parallel.enable_expert_parallel,
        "--enable-lora with EXL3": is_exl3 and vllm_config.lora_config,
    }
    if used := [option for option, is_used in unserved.items() if is_used]:
        raise Refusal(f"the plugin does not support {' or '.join(used)}. Use tensor parallelism alone.")


def _check_other_model(model_config: Any, options: dict[str, Any]) -> None:
    if model_config.quantization == "exl3":
        raise Refusal(f"another plugin has taken this EXL3 model. Add --quantization {Exl3Config.get_name()}.")
    if model_config.quantization != Exl3Config.get_name():
        raise Refusal(
            f"`--load-format {LOAD_FORMAT}` is for DeepSeek-V4.1 and for models whose config.json has "
            '"quant_method": "exl3". Leave it out.'
        )
    if options.keys() - {"unpack_dense", "bulk_load"}:
        raise Refusal(
            '--model-loader-extra-config is only for DeepSeek-V4.1, apart from "unpack_dense" and "bulk_load". '
            "Leave out the rest."
        )
    if rescaled := RESCALED & {*model_config.architectures, model_config.hf_text_config.model_type}:
        raise Refusal(
            f"ExLlamaV3 rescales the weights of {min(rescaled)} in a way that its packs do not record, so vLLM would "
            "answer wrongly. Serve this model in another format."
        )

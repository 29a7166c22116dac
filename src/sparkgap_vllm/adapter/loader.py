"""`--load-format sparkgap`. vLLM makes one loader for the model, and another for its drafter."""

import ctypes
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from sparkgap_vllm.adapter import contract
from sparkgap_vllm.adapter.options import Options, check_served
from sparkgap_vllm.adapter.quantization import MODEL_TYPE, Exl3Config
from sparkgap_vllm.checkpoint import shards
from sparkgap_vllm.errors import Refusal

if TYPE_CHECKING:
    from sparkgap_vllm.adapter.family import Family


class Loader(BaseModelLoader):
    """Its imports wait until it is used, since they bring in the kernels and vLLM's layers."""

    def __init__(self, load_config: Any) -> None:
        contract.require(contract.COMMON)
        contract.warn_if_untested()
        super().__init__(load_config)
        self._options = Options.parse(load_config.model_loader_extra_config)

    def download_model(self, model_config: Any) -> None:
        """The model is a folder on this machine."""

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        check_served(vllm_config, model_config)

        from sparkgap_vllm.adapter.weights import Weights

        family = self._family_of(vllm_config, model_config, prefix)
        try:
            with Exl3Config.answering_for(family), family.building():
                model = super().create_model(vllm_config, model_config, prefix)
        except AttributeError as error:
            if error.name != "weight" or not hasattr(error.obj, "quant_method"):
                raise
            raise Refusal(
                f"vLLM's model reads the weight of {getattr(error.obj, 'prefix', 'a layer')} itself, so that layer "
                "cannot be EXL3. Serve this model in another format."
            ) from error
        device = torch.empty(0).device  # vLLM builds a model inside `with device:`.
        self._weights = Weights(model, family, device, is_drafter=model_config.runner_type == "draft")
        self._weights.compile_kernels()
        family.compile_stock_kernels()
        trim_heap()
        self._weights.allocate()
        family.built(model)
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        self._weights.load()
        del self._weights  # vLLM keeps the loader, and the headers take 100 MB
        trim_heap()

    def _family_of(self, vllm_config: Any, model_config: Any, prefix: str) -> "Family":
        from sparkgap_vllm.adapter.family import Family

        if model_config.hf_config.model_type != MODEL_TYPE:
            return Family(shards.checkpoint_in(Path(model_config.model)), self._options, prefix)
        contract.require(contract.V41)

        from sparkgap_vllm.adapter.v41.family import V41

        return V41(vllm_config, model_config, self._options)


def trim_heap() -> None:
    """glibc would keep what the compiler's and the readers' threads have freed."""
    ctypes.CDLL(None).malloc_trim(0)

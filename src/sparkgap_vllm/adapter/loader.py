"""`--load-format sparkgap`. vLLM makes one loader for the model, and another for its drafter."""

import ctypes
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from sparkgap_vllm.adapter import version
from sparkgap_vllm.adapter.options import Options, check_served
from sparkgap_vllm.adapter.quantization import Exl3Config

DRAFTER = "DSparkV41DraftModel"
# The drafter is given the model's own once it is loaded.
BORROWED_BY_DRAFTER = {"model.embed_tokens.weight", "lm_head.weight"}


class Loader(BaseModelLoader):
    """Its imports wait until it is used, since they bring in the model's code."""

    def __init__(self, load_config: Any) -> None:
        version.require_supported()
        super().__init__(load_config)
        self._options = Options.parse(load_config.model_loader_extra_config)

    def download_model(self, model_config: Any) -> None:
        """The model is a folder on this machine."""

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        check_served(vllm_config, model_config)

        from sparkgap_vllm.adapter.v41 import rebinding, staging
        from sparkgap_vllm.checkpoint import shards
        from sparkgap_vllm.checkpoint.pack import Pack
        from sparkgap_vllm.engram import tables

        folder, config = Path(model_config.model), model_config.hf_config
        is_drafter = DRAFTER in model_config.architectures
        stored = shards.checkpoint_in(folder)
        own = {n: t for n, t in stored.items() if n.startswith("mtp.") == is_drafter and not tables.is_table(n)}
        on_disk = []
        if not is_drafter:
            engram = self._options.engram
            found = tables.find(shards.tensors_in(engram) if engram else stored, engram or folder, config)
            if self._options.engram_in_memory:
                own |= {name: tensor for table in found for name, tensor in table.tensors.items()}
            else:
                on_disk = found
        self._pack = Pack(own, config)
        exl3 = vllm_config.quant_config if isinstance(vllm_config.quant_config, Exl3Config) else None
        if exl3:
            self._pack.check_ranks(vllm_config.parallel_config.tensor_parallel_size)
            exl3.pack = self._pack
        with rebinding.layers(exl3=exl3 is not None, engram_on_disk=bool(on_disk)):
            model = super().create_model(vllm_config, model_config, prefix)
        if exl3:
            exl3.pack = None
        if on_disk:
            rebinding.before_each_step(model, staging.Staging(model.language_model.model, on_disk).stage)
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        from sparkgap_vllm.adapter import weights

        loaded = weights.load(model, self._pack)
        weights.check_complete(model, loaded | BORROWED_BY_DRAFTER if DRAFTER in model_config.architectures else loaded)
        del self._pack  # vLLM keeps the loader, and the headers take 100 MB
        ctypes.CDLL(None).malloc_trim(0)  # or glibc keeps the readers' buffers for good

"""Describes the method to vLLM. Each of its processes imports this, but only if the method is used."""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig

from sparkgap_vllm.adapter import contract, log
from sparkgap_vllm.adapter.quantization import MODEL_TYPE
from sparkgap_vllm.adapter.v41.drafts import METHOD, SPECULATOR
from sparkgap_vllm.adapter.v41.drafts.options import DraftOptions
from sparkgap_vllm.errors import Refusal


class DraftConfig(DSparkSpeculatorConfig):
    """With copy drafts, vLLM's `num_speculative_tokens` becomes the widest draft, since it sizes buffers and caches."""

    supported_options = DSparkSpeculatorConfig.supported_options | {"speculator_options"}

    @classmethod
    def apply_options(cls, spec: Any) -> None:
        super().apply_options(spec)
        if spec.target_model_config.hf_config.model_type != MODEL_TYPE:
            raise Refusal(f'the speculative method "{METHOD}" is only for DeepSeek-V4.1. Use "dspark".')
        if spec.enable_adaptive_verification or spec.num_speculative_tokens_per_batch_size:
            raise Refusal(
                f'the speculative method "{METHOD}" chooses the drafts\' length itself. Leave out '
                'enable_adaptive_verification and num_speculative_tokens_per_batch_size, or use "dspark".'
            )
        options = DraftOptions.parse(spec.speculator_options or {}, spec.num_speculative_tokens)
        if spec.draft_sample_method == "probabilistic" and (options.copy_drafts or options.markov_screen):
            # The sampler would judge a copied token by the drafter's distribution, which it was not drawn from.
            log.info("sparkgap: drafts are sampled, so copy drafts and the Markov screen are off.")
            options = options.model_copy(update={"copy_drafts": 0, "markov_screen": False})
        spec.speculator_options, spec.num_speculative_tokens = options.model_dump(), options.widest

    @property
    def speculator_class(self) -> Any:
        given = self.spec_config.speculator_options
        if not (given["confident_drafts"] or given["copy_drafts"] or given["markov_screen"]):
            return DSparkSpeculatorConfig.speculator_class
        contract.require(contract.DRAFTS)
        return SPECULATOR

    @property
    def prefer_dense_token_history(self) -> bool:
        return bool(self.spec_config.speculator_options["copy_drafts"])

    @property
    def num_query_tokens(self) -> int:
        return int(self.spec_config.speculator_options["block"] + (not self.sample_from_anchor))


def _graph_for_each_width(config: Any, widest: int, stock: Any = VllmConfig.get_decode_cudagraph_query_lens) -> Any:
    options = DraftOptions.of(config)
    return options.graphs(config.scheduler_config.max_num_seqs) if options else stock(config, widest)


# vLLM's own schedule of widths allows only one for each count of streams.
VllmConfig.get_decode_cudagraph_query_lens = _graph_for_each_width

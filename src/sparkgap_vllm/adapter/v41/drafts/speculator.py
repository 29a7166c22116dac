"""vLLM's DSpark drafter, followed by the choice of the drafts that the next step verifies."""

import copy
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu import warmup
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from sparkgap_vllm.adapter.v41.drafts import SCHEDULER, model_state
from sparkgap_vllm.adapter.v41.drafts.choice import Choice
from sparkgap_vllm.adapter.v41.drafts.markov import MarkovScreen
from sparkgap_vllm.adapter.v41.drafts.options import DraftOptions
from sparkgap_vllm.adapter.v41.drafts.rings import Rings
from sparkgap_vllm.adapter.v41.drafts.scheduler import Scheduler
from sparkgap_vllm.adapter.v41.drafts.tally import Tally
from sparkgap_vllm.errors import Refusal


class Speculator(DSparkSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        options = DraftOptions.of(vllm_config)
        assert options
        _check(vllm_config, options)
        # DSpark sizes its block from the configuration that it is made with.
        narrow, spec = copy.copy(vllm_config), copy.copy(vllm_config.speculative_config)
        narrow.speculative_config, spec.num_speculative_tokens = spec, options.block
        super().__init__(narrow, device)
        self.vllm_config.speculative_config = vllm_config.speculative_config
        self._options, self._choice = options, Choice(options, req_states)
        self.tally = Tally(self._choice)
        self._screen: MarkovScreen | None = None

    def load_model(self, target_model: Any) -> None:
        super().load_model(target_model)
        if self._options.cuts_drafts:
            if self.model.model.confidence_head is None:
                raise Refusal("this drafter has no confidence head. Turn confident_drafts and copy_drafts off.")
            self.use_confidence_head = True
            if hasattr(self.model, "sample_sequential"):
                del self.model.sample_sequential  # Hopper's fused sampler computes no confidences.
            rows = self._options.copy_drafts + 1
            model_state.extend(
                target_model, Rings(target_model, rows, self.max_num_reqs, self.device) if rows > 1 else None
            )
        if self._options.markov_screen and (matrix := self.model.markov_bias_weight()) is not None:
            self._screen = MarkovScreen(self.model.model.markov_head.markov_w1.weight.data, matrix.data)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self._choice.forget(req_index)

    def reset_state(self) -> None:
        self.tally.clear()

    @torch.inference_mode()
    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        drafted = super().propose(input_batch, *args, **kwargs)
        if not self._options.cuts_drafts:
            return drafted
        if kwargs.get("dummy_run") or kwargs["num_speculative_tokens"] == 0:
            return self._choice.drafts[: input_batch.num_reqs]  # vLLM does not use them.
        if input_batch.num_draft_tokens:
            self.tally.add(input_batch, num_sampled=args[4])
        return self._choice(input_batch.idx_mapping, drafted, self._first_ranks_confidences(len(drafted)))

    def _first_ranks_confidences(self, streams: int) -> torch.Tensor:
        """Each rank computes its own. A last bit's difference could give them different drafts, and then replies."""
        gathered: torch.Tensor = get_tp_group().all_gather(self.draft_token_confidence_probs[:streams], dim=0)
        return gathered[:streams]

    def _sample_markov_chain(
        self, base_logits: torch.Tensor, hidden: torch.Tensor, prev: torch.Tensor, *args: Any, prev_indices: Any = None
    ) -> Any:
        if not self._screen:
            return super()._sample_markov_chain(base_logits, hidden, prev, *args, prev_indices=prev_indices)
        out = args[-1]
        return self._confidence(hidden, self._screen(base_logits, prev[prev_indices], out), out.shape)


def _check(config: Any, options: DraftOptions) -> None:
    if options.copy_drafts and not issubclass(config.scheduler_config.get_scheduler_cls(), Scheduler):
        raise Refusal(f"copy drafts need their scheduler. Add `--scheduler-cls {SCHEDULER}`, or set copy_drafts to 0.")
    if config.parallel_config.enable_batch_sharded_sampling:
        raise Refusal('the plugin\'s drafts do not support --enable-batch-sharded-sampling. Use the method "dspark".')


def _warm_up_streams(runner: Any, streams: int, tokens: int, stock: Any = warmup._cap_num_warmup_reqs) -> Any:
    """vLLM would give every stream the widest draft. Attention has hung on GB10 with more rows than a real step has."""
    if options := DraftOptions.of(runner.vllm_config):
        streams = min(streams, options.graphs(runner.max_num_reqs)[options.widest + 1])
    return stock(runner, streams, tokens)


warmup._cap_num_warmup_reqs = _warm_up_streams

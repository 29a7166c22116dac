"""Gives prompts the whole of each step while no request is decoding."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from sparkgap_vllm.adapter.options import Options


class FullStepScheduler(AsyncScheduler):
    """`--long-prefill-token-threshold` keeps steps short for the sake of streams, but vLLM lifts it only for a prompt
    that is alone. A step reads nearly every expert however few its rows, so two prompts would pay for that twice over.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fills_steps = Options.parse(self.vllm_config.load_config.model_loader_extra_config).full_steps

    def _effective_long_prefill_threshold(self, num_eligible_reqs: int) -> int:
        threshold: int = super()._effective_long_prefill_threshold(num_eligible_reqs)
        if not (self._fills_steps and threshold and all(request.is_prefill_chunk for request in self.running)):
            return threshold
        # The first prompt gets what is left once each of the others has its usual share.
        others = min(num_eligible_reqs, self.max_num_running_reqs) - 1
        return max(threshold, int(self.max_num_scheduled_tokens - others * threshold))

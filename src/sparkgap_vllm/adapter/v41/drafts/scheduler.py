"""Gives each decode step its width. The GPU's drafts are known here only two steps later, so it follows them."""

from collections import deque
from typing import Any

from sparkgap_vllm.adapter.v41.drafts.options import WIDE_STEPS, DraftOptions
from sparkgap_vllm.adapter.v41.full_steps import FullStepScheduler
from sparkgap_vllm.errors import Refusal


class Scheduler(FullStepScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.scheduler_config.async_scheduling:
            raise Refusal(
                "the plugin's scheduler needs asynchronous scheduling. "
                "Turn that on, or leave out --scheduler-cls and set copy_drafts to 0."
            )
        options = DraftOptions.of(self.vllm_config)
        self._options = options if options and options.copy_drafts else None
        self._lengths = deque[dict[str, int]](maxlen=WIDE_STEPS)  # of each request's drafts, in the last steps
        if self._options:
            # With such a table, vLLM does not pad a prompt's last token to the widest step.
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.scheduler_config.max_num_seqs + 1)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """vLLM has reserved the widest draft for each stream. All get the same share of it, as a CUDA graph needs."""
        if self._options:
            decoding = [request for request in self.running if request.spec_token_ids]
            lengths = (step.get(request.request_id, 0) for step in self._lengths for request in decoding)
            width = self._options.width_for(len(decoding), lengths)
            for request in decoding:
                request.spec_token_ids = request.spec_token_ids[:width]
        return super().schedule(*args, **kwargs)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        verified = scheduler_output.scheduled_spec_decode_tokens
        lengths = zip(model_runner_output.req_ids, model_runner_output.num_drafted_tokens_per_req or (), strict=False)
        self._lengths.append({request: length for request, length in lengths if request in verified})
        return super().update_from_output(scheduler_output, model_runner_output)

    def make_spec_decoding_stats(
        self, stats: Any, num_draft_tokens: int, num_accepted_tokens: int, num_verified_tokens: int
    ) -> Any:
        """Drafts that the step had no room for do not count against the rate of acceptance."""
        return super().make_spec_decoding_stats(stats, num_verified_tokens, num_accepted_tokens, num_verified_tokens)

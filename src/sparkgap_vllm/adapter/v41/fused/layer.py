"""Stands in for `DeepseekV4DecoderLayer.forward` in a step of few rows."""

from typing import Any, Self

import torch
from vllm.model_executor.kernels.mhc.tilelang import mhc_post_tilelang
from vllm.models.deepseek_v41.nvidia.model import DeepseekV4DecoderLayer
from vllm.models.deepseek_v41.nvidia.ops.mhc import hc_expand

from sparkgap_vllm.adapter.methods import Exl3LinearMethod, Exl3MoEMethod
from sparkgap_vllm.adapter.v41.fused.attention import attend
from sparkgap_vllm.adapter.v41.fused.experts import feed_forward
from sparkgap_vllm.adapter.v41.fused.parts import side_streams, storage_of
from sparkgap_vllm.adapter.v41.fused.selected_keys import SelectedKeys
from sparkgap_vllm.exl3 import Kernel
from sparkgap_vllm.exl3.batch import Batch
from sparkgap_vllm.exl3.kernels import Arithmetic, decodes
from sparkgap_vllm.fused import kernels
from sparkgap_vllm.fused.streams import Coefficients, Mixer, mix


class FusedLayer:
    def __init__(self, layer: Any, keys: SelectedKeys) -> None:
        self._layer, self._stock, self._keys = layer, layer.forward, keys
        self._codebook, self._top_k = layer.attn.wq_b.quant_method.codebook, layer.ffn.n_activated_experts

    @classmethod
    def of(cls, model: Any) -> list[Self]:
        """For all of its layers, or for none."""
        layers, keys = [each for each in model.modules() if isinstance(each, DeepseekV4DecoderLayer)], SelectedKeys()
        side_streams[:] = layers[0].attn.aux_stream_list or side_streams
        return [cls(layer, keys) for layer in layers] if all(map(_fits, layers)) else []

    def kernels(self) -> list[Kernel]:
        attn, moe = self._layer.attn, self._layer.ffn
        widths = kernels.Widths(
            normalize_inputs=attn.hidden_size,
            normalize_latents=max(attn.q_lora_rank, attn.head_dim),
            embed_queries=attn.head_dim,
            rotate_heads=attn.wo_a.input_size,
            rotate_through=attn.wo_b.input_size_per_partition,
            gate_experts=moe.shared_experts.down_proj.input_size_per_partition,
        )
        return kernels.of_layer(Arithmetic.of(self._codebook), widths, moe.n_routed_experts, self._top_k)

    def install(self) -> None:
        self._layer.forward = self
        self._layer.ffn.gate.allow_ll_bf16_gemm = False  # It is for few rows, so vLLM need not compile it.

    def __call__(self, x: Any, positions: torch.Tensor, *args: Any, **options: Any) -> Any:
        fuses = positions.is_cuda and len(positions) and decodes(len(positions), self._top_k)
        return (self._forward if fuses else self._stock)(x, positions, *args, **options)

    def _forward(
        self,
        x: Any,
        positions: torch.Tensor,
        input_ids: torch.Tensor,
        pre_mix: torch.Tensor | None = None,
        post_mix: torch.Tensor | None = None,
        res_mix: torch.Tensor | None = None,
        residual: Any = None,
        engram_hashes: torch.Tensor | None = None,
        engram_mask: torch.Tensor | None = None,
        *,
        capture_previous_aux: bool = False,
        mega_gate_metadata: None = None,
    ) -> Any:
        layer, mean = self._layer, None
        if residual is None:  # The first layer starts from the embedding.
            residual, x = hc_expand(x, layer.hc_mult) if x.dim() == 2 else x, None
        if layer.engram is not None and engram_hashes is not None:
            if x is not None:
                residual, x = mhc_post_tilelang(x, residual, post_mix, res_mix), None
                mean = residual.mean(dim=1) if capture_previous_aux else None
            residual = layer.engram(residual, engram_hashes[:, layer.engram.layer_hash_index], engram_mask)
        with_mean, previous = capture_previous_aux and x is not None, Coefficients(pre_mix, post_mix, res_mix)
        batch = Batch(storage_of(layer.attn.wq_b), len(positions))
        first = mix(self._mixer("attn"), residual, x, previous, with_mean)
        attended = attend(layer, batch, first, positions, self._keys)
        second = mix(self._mixer("ffn"), first.streams, attended, first.coefficients)
        (pre, post, comb), x = second.coefficients, feed_forward(layer, batch, second, input_ids)
        return x, second.streams, post, comb, pre, first.mean if with_mean else mean

    def _mixer(self, sublayer: str) -> Mixer:
        layer = self._layer
        weights = [getattr(layer, f"hc_{sublayer}_{name}") for name in ("fn", "scale", "base")]
        return Mixer._make([*weights, layer.hc_sinkhorn_iters, layer.rms_norm_eps, layer.hc_eps, layer.hc_post_alpha])


def _fits(layer: Any) -> bool:
    """Other packs keep some matrices native, and vLLM has other passes for other GPUs and caches."""
    attn, moe, shared = layer.attn, layer.ffn, layer.ffn.shared_experts
    has_another_pass = layer.use_sequence_parallel or layer.fuse_mhc_all_reduce or attn.accepts_unnormed_unroped_query
    if has_another_pass or attn.kv_cache_torch_dtype != torch.uint8:
        return False
    architecture = layer.hc_mult, moe.scoring_func, moe.renormalize
    if architecture != (kernels.STREAMS, "sqrtsoftplus", True) or moe.gate.e_score_correction_bias is None:
        return False
    routed = moe.experts.routed_experts.quant_method
    if (
        not isinstance(routed, Exl3MoEMethod)
        or shared is None
        or routed.width != shared.down_proj.input_size_per_partition
    ):
        return False
    linears = attn.fused_wqa_wkv, attn.wq_b, attn.wo_a, attn.wo_b, shared.gate_up_proj, shared.down_proj
    return all(
        isinstance(method, Exl3LinearMethod) and method.is_whole_blocks and method.codebook is routed.codebook
        for method in (linear.quant_method for linear in linears)
    )

"""An EXL3 checkpoint of DeepSeek-V4.1: which of its matrices make each of vLLM's layers, and each rank's share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from sparkgap_vllm.checkpoint.shards import Stored
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import Codebook, Matrix, Spec, check_ranks
from sparkgap_vllm.exl3.format import share, tiles

SUFFIXES = ("trellis", "suh", "svh", "mul1", "mcg")
FUSED = {"fused_wqa_wkv": ("wq_a", "wkv"), "gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


@dataclass(frozen=True, slots=True)
class Piece:
    """A matrix in the files, or one rank's share of it."""

    name: str
    trellis: Stored
    suh: Stored
    svh: Stored
    codebook: Codebook
    output_tiles: slice

    @property
    def spec(self) -> Spec:
        input_tiles, _, words = self.trellis.shape
        return Spec.of((input_tiles, self.output_tiles.stop - self.output_tiles.start, words), self.codebook)

    def cut_inputs(self, rank: int, ranks: int) -> Self:
        channels = share(self.spec.inputs, rank, ranks)
        return replace(self, trellis=self.trellis.rows(tiles(channels)), suh=self.suh.rows(channels))

    def cut_outputs(self, rank: int, ranks: int) -> Self:
        channels = share(self.spec.outputs, rank, ranks)
        return replace(self, output_tiles=tiles(channels), svh=self.svh.rows(channels))

    def read(self) -> Matrix:
        return Matrix(self.trellis.read_columns(self.output_tiles), self.suh.read(), self.svh.read(), self.codebook)


@dataclass(frozen=True)
class Pack:
    """The headers decide how each matrix is stored: packs do not agree on how `config.json` says it."""

    tensors: Mapping[str, Stored]
    config: Any  # vLLM's DeepseekV41Config

    def is_exl3(self, matrix: str) -> bool:
        return f"{matrix}.trellis" in self.tensors

    def piece(self, matrix: str) -> Piece:
        try:
            trellis, suh, svh = (self.tensors[f"{matrix}.{suffix}"] for suffix in SUFFIXES[:3])
            spec = Spec.of(trellis.shape, Codebook.of(matrix, self.tensors))
            spec.check_tensors(trellis, suh, svh)
        except KeyError as error:
            raise Refusal(f"the checkpoint lacks {error.args[0]}. A layer must be wholly EXL3 or not at all.") from None
        except ValueError as error:
            raise Refusal(f"{matrix} is not an EXL3 matrix. {error} Use another pack.") from None
        return Piece(matrix, trellis, suh, svh, spec.codebook, slice(0, trellis.shape[1]))

    def matrices_of(self, prefix: str) -> list[str]:
        """The checkpoint's names for the matrices of vLLM's layer `prefix`, in the order of their outputs."""
        path, _, leaf = prefix.rpartition(".")
        if leaf == "lm_head":
            return ["head"]
        if leaf == "main_proj":
            return ["mtp.0.main_proj"]
        if leaf == "context_wkv_proj":
            return [f"mtp.{stage}.attn.wkv" for stage in range(self.config.num_nextn_predict_layers)]
        path = re.sub(r"^.*\blayers\.(\d+)", lambda found: self._layer_name(int(found[1])), path)
        if leaf == "experts":
            drafts = getattr(self.config, "dspark_n_routed_experts", 0) if path.startswith("mtp.") else 0
            experts = range(drafts or self.config.n_routed_experts)
            return [f"{path}.experts.{expert}.{part}" for expert in experts for part in ("w1", "w3", "w2")]
        if leaf == "wo_a" and f"{path}.wo_a.weight" not in self.tensors:
            return [f"{path}.wo_a.slice.{group}" for group in range(self.config.o_groups)]
        return [f"{path}.{part}" for part in FUSED.get(leaf, (leaf,))]

    def check_ranks(self, ranks: int) -> None:
        """Refuses before anything is allocated, with the counts that suit all of the pack's matrices."""
        config = self.config
        cuts = {
            r"experts\.(\d+\.)?w1": ("an expert's width", config.moe_intermediate_size),
            r"^head": ("the vocabulary", config.vocab_size),
            r"attn\.wq_b": ("the query heads' channels", config.num_attention_heads * config.head_dim),
            r"attn\.wo_b": ("the output groups' channels", config.o_groups * config.o_lora_rank),
            r"engram\.wkv": ("Engram's keys and value", (config.hc_mult + 1) * config.hidden_size),
        }
        names = "\n".join(name for name in self.tensors if name.endswith(".trellis"))
        widths = dict(cut for pattern, cut in cuts.items() if re.search(rf"{pattern}\.trellis$", names, re.MULTILINE))
        try:
            check_ranks(widths, ranks, wholes={"the output groups": config.o_groups})
        except ValueError as error:
            raise Refusal(error) from None

    def _layer_name(self, index: int) -> str:
        """vLLM numbers the drafter's layers on from the model's."""
        stage = index - self.config.num_hidden_layers
        return f"layers.{index}" if stage < 0 else f"mtp.{stage}"

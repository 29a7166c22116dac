"""Kernels that update a long step's largest tensors where they lie, for less memory and fewer passes over it."""

from sparkgap_vllm.in_place.kernels import Boundary, Mixer, needed, rotate_heads, suits

__all__ = ["Boundary", "Mixer", "needed", "rotate_heads", "suits"]

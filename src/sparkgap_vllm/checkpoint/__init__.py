"""Reads a checkpoint from the disk: its headers, its EXL3 matrices and each rank's share. It does not import vLLM."""

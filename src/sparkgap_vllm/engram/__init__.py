"""Engram's tables, left on the disk in their original shards. It does not import vLLM."""

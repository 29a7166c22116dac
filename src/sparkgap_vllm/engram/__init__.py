"""Engram's tables, left on the disk in their original shards. Only `layer` and `staging` need vLLM."""

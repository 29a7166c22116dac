"""KV cache blocks on each rank's own disk, so that they outlast a restart. It does not import vLLM."""

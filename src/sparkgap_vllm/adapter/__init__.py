"""All of the plugin that touches vLLM."""

import logging

LOAD_FORMAT = "sparkgap"

# vLLM shows only the loggers under its own name.
log = logging.getLogger("vllm.sparkgap")

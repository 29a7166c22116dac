"""The engines that sparkgap drives. To add one, subclass `Engine` in a new module and import that module here."""

from sparkgap.engines import vllm, sglang, tensorfold, transformers, command  # noqa: F401, I001 - in order of precedence
from sparkgap.engines.base import ENGINES as ENGINES

"""The engines that sparkgap drives. To add one, subclass `Engine` in a new module and import that module here."""

# Where a recipe gives two engines' flags for one quantity, the rules read that of the engine named first.
from sparkgap.engines import vllm, sglang, tensorfold, transformers, command  # noqa: F401, I001
from sparkgap.engines.base import ENGINES as ENGINES

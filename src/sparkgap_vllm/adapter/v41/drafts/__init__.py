"""The speculative method `sparkgap`: DSpark's drafts cut by their confidence, and long drafts copied from the context.

The GPU chooses each stream's drafts and ends them with -1 (`choice`). A step has a fixed width, for its CUDA graph, and
its rows past a stream's drafts are dead (`dead_rows`). The scheduler widens the steps while drafts are long.
"""

METHOD = "sparkgap"
CONFIG = f"{__name__}.config.DraftConfig"
SPECULATOR = f"{__name__}.speculator.Speculator"
SCHEDULER = f"{__name__}.scheduler.Scheduler"

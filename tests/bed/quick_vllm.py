"""The real `vllm` command with less waste around it. `engines.vllm` installs it beside the stock one."""

import gc
import multiprocessing
import os
import time

if __name__ == "__main__":
    gc.set_threshold(200_000)
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Even in eager mode it would compile its sampler with g++.
    # For n-gram drafts numba would compile for seconds, and raise torch's threads, which spin, to one for each core.
    os.environ |= {"NUMBA_DISABLE_JIT": "1", "NUMBA_NUM_THREADS": "1"}
    # The engine and the worker are forked. Spawned, each would import vLLM again, which is over half of a boot.
    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: forking
    os.sched_yield = lambda: time.sleep(0.001)  # Each spins on a core while it waits for the other.

    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # In a new home, that is one more import of vLLM.
    main()

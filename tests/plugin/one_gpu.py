"""The catalog's recipe for the plugin, as one rank on the `vllm` that is on the PATH."""

import os
import re
import tomllib

from sparkgap.node.repack import repack
from tests.bed.head import CHECKOUT

# A GB10's default. On Hopper it also lets vLLM replay attention's metadata from CUDA graphs.
DENSE_INDEXERS = "--attention-config.indexer_sparse_logits=false"
# The recipe's cache in GiB, by the context and the size that the user gives. vLLM and `check` must agree.
FITTED_CACHES = {
    (2**20, None): 2.30,
    (2**18, None): 2.30,
    (2**15, None): 0.74,
    (2**20, 2**31): 2.30,
    (2**18, 2**30): 1.0,
}


def recipe_outside_its_image():
    """Its flags and variables stay. The container and the second node go."""
    recipe = tomllib.loads((CHECKOUT / "src/sparkgap/recipes/catalog/deepseek-v4.1-flash-vllm.toml").read_text())
    for key in ("required_nodes", "docker_image", "image_gb"):
        del recipe[key]
    recipe["settings"] |= {"host": "127.0.0.1", "served_name": "m", "min_avail_gib": 1}
    recipe["settings"]["rdma"]["default"] = False
    del recipe["settings"]["fast_start"]["env"]["PYTHONPYCACHEPREFIX"]  # a folder of the container
    recipe["env"]["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    return recipe


def recipe_for_one_gpu(model, engram, *flags):
    """With no downloads. `engram` has the tables. They are repacked into the folder `repacked` beside it."""
    recipe = recipe_outside_its_image()
    for key in ("model_revision", "inputs", "steps"):
        del recipe[key]
    list(repack(repacked := engram.with_name("repacked"), engram, model))
    for key, folder in (("args", repacked), ("args_if_off", engram)):
        recipe["settings"]["engram_repack"][key] = [f"--model-loader-extra-config.engram={folder}"]
    return recipe | {"model": str(model), "args": [*recipe["args"], DENSE_INDEXERS, *flags]}


def late_kernels(log):
    """What vLLM's monitor, or the plugin, saw compile after the server was ready."""
    return sorted(set(re.findall(r"compilation during inference: (\w+)", log)))

"""Checkpoints of any size that take no disk: real headers over sparse files."""

import ctypes
import itertools
import json
import math
import mmap

import numpy as np

from sparkgap_vllm.checkpoint.shards import DTYPES
from sparkgap_vllm.exl3 import Codebook
from sparkgap_vllm.synthetic import SIX_LAYERS, files
from tests.data import configs, read_inventory

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FULL_SIZE = SIX_LAYERS | configs.V41_TEXT
FULL_STEPS = ["--scheduler-cls", "sparkgap_vllm.adapter.v41.drafts.scheduler.Scheduler"]


def with_plugin(folder, **options):
    """vLLM's words for loading that folder through the plugin."""
    return [folder, "--load-format", "sparkgap", "--model-loader-extra-config", json.dumps(options, default=str)]


def with_disk_cache(folder, gib):
    connector = {"kv_connector": "DiskCache", "kv_connector_module_path": "sparkgap_vllm.adapter.v41.disk_cache"}
    connector |= {
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"folder": str(folder), "gib": gib},
    }
    return ["--kv-transfer-config", json.dumps(connector)]


def write_sparse(path, tensors, header_padding=0):
    """`tensors` gives each name's dtype and shape. Returns where each begins in the file."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * DTYPES[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + header_padding)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return {name: 8 + len(text) + entry["data_offsets"][0] for name, entry in header.items()}


def generated_headers(config, form, codebook=Codebook.MUL1):
    """Each file's tensors, as the generator would write them."""
    return {
        file: {
            name: (DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
            for weight in weights
            for name, tensor in weight.draw(form, codebook, "meta").items()
        }
        for file, weights in files.shards(config, form).items()
    }


def inventory(name):
    """Each tensor of a published checkpoint, with its dtype and shape."""
    tensors = {}
    for entry in read_inventory(f"deepseek-v4.1-flash.{name}")["tensors"]:
        ranges = ([n for first, last in spans for n in range(first, last + 1)] for spans in entry["index"].values())
        for numbers in itertools.product(*ranges):
            full_name = entry["pattern"].format(**dict(zip(entry["index"], numbers, strict=True)))
            tensors[full_name] = entry["dtype"], tuple(entry["shape"])
    return tensors


def write_sparse_tables(folder, config):
    for layer, rows in zip(config["engram_layer_ids"], config["engram_num_embeddings"], strict=True):
        name = f"layers.{layer}.engram.embed"
        tensors = {f"{name}.weight": ("F8_E4M3", (rows, 256)), f"{name}.scale": ("F8_E8M0", (rows, 8))}
        write_sparse(folder / f"{layer}.safetensors", tensors)


def cached_bytes(path):
    """How much of the file is in the page cache."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        address, size = np.frombuffer(pages, np.uint8).ctypes.data, len(pages)
        resident = np.zeros(-(-size // mmap.PAGESIZE), np.uint8)
        arguments = ctypes.c_void_p(address), ctypes.c_size_t(size), ctypes.c_void_p(resident.ctypes.data)
        assert ctypes.CDLL(None).mincore(*arguments) == 0
    return int(np.count_nonzero(resident & 1)) * mmap.PAGESIZE

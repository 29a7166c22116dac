#!/usr/bin/env python3
"""STAND-INS for two programs of the four-Spark V4.1 image, which needs GB10s: `sglang` and `pack_engram.py`.

The name that it is run by decides which. They compute no model, but they refuse the flags, variables and files that the
real ones are known to refuse or to mishandle, and the ranks meet over the network as the real ones do.
"""

import argparse
import json
import os
import signal
import socket
import struct
import sys
import threading
import time
from pathlib import Path

# SGLang's real definitions, from `sglang_source.flags()`.
FLAGS = Path("/opt/sglang-flags.json")
MAGIC, HEADER_BYTES, ROW_BYTES = 0x31344E4531565344, 4096, 264
ENGRAM_LAYERS = (1, 14)
# What the image's Dockerfile sets.
BAKED = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "STATE_PATH": "/state", "OFFLOAD_MODE": "nvme"}
ENV = BAKED | dict(os.environ)


def require(condition, complaint):
    if not condition:
        sys.exit(f"RuntimeError: {complaint}")


def tensor(model, name):
    """Its shape and bytes."""
    shard = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"][name]
    content = (model / shard).read_bytes()
    body = 8 + struct.unpack_from("<Q", content)[0]
    entry = json.loads(content[8:body])[name]
    start, end = entry["data_offsets"]
    require(body + end <= len(content), f"{shard} is cut short")
    return entry["shape"], content[body + start : body + end]


def packed(model, layer, rank, ranks):
    """The name and content of one rank's file: a header, then each row's 256 values and 8 scales."""
    (rows, _), values = tensor(model, f"layers.{layer}.engram.embed.weight")
    _, scales = tensor(model, f"layers.{layer}.engram.embed.scale")
    first, end = rows * rank // ranks, rows * (rank + 1) // ranks
    header = struct.pack("<6Q", MAGIC, layer, first, end, rows, ROW_BYTES).ljust(HEADER_BYTES, b"\0")
    body = b"".join(values[256 * row :][:256] + scales[8 * row :][:8] for row in range(first, end))
    return f"engram-l{layer}-r{rank}of{ranks}.bin", header + body


def pack_engram():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", type=Path, default=ENV.get("DSV41_SOURCE", "/models/DeepSeek-V4.1-Flash"))
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--tp", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    require(0 <= options.rank < options.tp, "the rank is out of range")
    require([name for _, name in socket.if_nameindex()] == ["lo"], "a step was given a network")
    for layer in ENGRAM_LAYERS:
        name, content = packed(options.model, layer, options.rank, options.tp)
        (options.out / name).write_bytes(content)


def parse_serve(words):
    require(words[:1] == ["serve"], "the command is `sglang serve`")
    parser = argparse.ArgumentParser(prog="sglang serve", allow_abbrev=False)
    for flag, known in json.loads(FLAGS.read_text()).items():
        takes = {"nargs": known["nargs"], "choices": known["choices"] and list(map(str, known["choices"]))}
        if known["dest"] != "help":
            parser.add_argument(flag, dest=known["dest"], **{"action": "store_true"} if known["nargs"] == 0 else takes)
    return parser.parse_args(words[1:])


def check_variables(options):
    require(ENV["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:False", "expandable segments give NaN")
    require(ENV.get("SGLANG_RUST_BUILD_MODE") == "never", "the start would hang in cargo")
    require(not {"DSPARK_SPS_TABLE", "HF_TOKEN"} & ENV.keys(), "an SPS table or a token was passed in")
    require(ENV.get("DSV41_INDEXER_CHUNKED") == "1" or options.chunked_prefill_size == "1024", "the chunk is too big")
    require(ENV.get("DSV41_MOE_B12X_NEXT") != "1" or options.ep_size == "1", "b12x_next dies with expert parallelism")
    for name, value in {
        "DSV41_SOURCE": options.model_path,
        "TP_SIZE": options.tp_size,
        "NNODES": options.nnodes,
        "CHUNKED_PREFILL_SIZE": options.chunked_prefill_size,
        "CUDA_GRAPH_MAX_BS_DECODE": options.cuda_graph_max_bs_decode,
        "DSPARK_BLOCK_SIZE": options.speculative_dspark_block_size,
    }.items():
        require(ENV.get(name) == value, f"{name} is {ENV.get(name)}, but its flag says {value}")
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        socket.if_nametoindex(ENV[name].lstrip("="))
    require(os.access(ENV["STATE_PATH"], os.W_OK), "STATE_PATH cannot be written")


def check_files(options):
    model = Path(options.model_path)
    require(json.loads((model / "config.json").read_text())["model_type"] == "deepseek_v41", "this is another model")
    for name in json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]:
        tensor(model, name)
    for layer in ENGRAM_LAYERS if options.load_format != "dummy" else ():
        name, content = packed(model, layer, int(options.node_rank), int(options.tp_size))
        require(Path(ENV["DSV41_PACKED_DIR"], name).read_bytes() == content, f"{name} does not hold this rank's rows")


def meet(options):
    """Every rank must arrive, from the address that it advertises, with the same flags."""
    address, _, port = options.dist_init_addr.partition(":")
    flags = {name: value for name, value in vars(options).items() if name not in ("node_rank", "model_path", "config")}
    if options.node_rank != "0":
        while (peer := socket.socket()).bind((ENV["SGLANG_HOST_IP"], 0)) or peer.connect_ex((address, int(port))):
            time.sleep(0.05)
        peer.sendall(json.dumps([options.node_rank, flags]).encode() + b"\n")
        return
    with socket.create_server((address, int(port))) as listener:
        arrived = dict(json.loads(listener.accept()[0].makefile().readline()) for _ in range(int(options.nnodes) - 1))
    require(arrived == {str(rank): flags for rank in range(1, int(options.nnodes))}, "the ranks disagree")


def serve():
    options = parse_serve(sys.argv[1:])
    check_variables(options)
    check_files(options)
    require(":" not in options.served_model_name, "a served name cannot hold a colon")
    sys.argv[1:] = ["--name", options.served_model_name, *(["--config", options.config] if options.config else [])]
    require(bool(options.config) == (options.node_rank == "0"), "only the head is to have a key")
    sys.path.insert(0, "/")
    import standin_engine  # It reads its options as it is imported.

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # A container's first process has no default action.
    meet(options)
    print(f"rank {options.node_rank} of {options.nnodes} has its Engram rows", flush=True)
    if options.node_rank != "0":
        threading.Event().wait()
    standin_engine.Server((options.host, int(options.port)), standin_engine.Handler).serve_forever()


if __name__ == "__main__":
    {"sglang": serve, "pack_engram.py": pack_engram}[Path(sys.argv[0]).name]()

#!/usr/bin/env python3
"""STAND-INS for the six programs of TensorFold's image, which needs GB10s. The name that it is run by decides which.

They compute no model. They refuse the arguments, variables and files that the real ones are known to refuse, or to hang
or slow down on. The ranks meet as the real ones do, on a port that takes one connection.
"""

import argparse
import hashlib
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

ROPE = [f"rope-{kind}-{part}.f32" for kind in ("plain", "compressed") for part in ("cos", "sin")]
KIT = [*ROPE, "aot/aot.json", "engram.json", "vision/torch_fmha_sm120.cubin", "vision/gate_bias_vl.safetensors"]
ENGRAM = ["config.json", "model.safetensors.index.json", *(f"model-000{n}-of-00048.safetensors" for n in (47, 48))]
SWITCHES = {"graphs": "GRAPHS", "side": "HC_SIDE", "prefetch": "L2_PREFETCH", "aio": "ENGRAM_AIO"}
ENV = os.environ


def require(condition, error):
    if not condition:
        sys.exit(f"error: {error}")


def in_preparation():
    require([name for _, name in socket.if_nameindex()] == ["lo"], "a preparation step has a network")
    require("HF_TOKEN" not in ENV, "a preparation step has the hub's token")
    return [Path(word) for word in sys.argv[1:]]


def shards(model):
    index = json.loads((model / "model.safetensors.index.json").read_text())
    return [model / name for name in sorted(set(index["weight_map"].values()))]


def make_rope():
    config, kit = in_preparation()
    require(json.loads(config.read_text()) and (kit / "rope.json").is_file(), "no rope.json to compare with")
    for name in ROPE:
        (kit / name).write_text(name)


def make_bias_vl():
    model, output = in_preparation()
    output.write_bytes(hashlib.sha256(shards(model)[-1].read_bytes()).digest())


def make_token_map():
    model, output = in_preparation()
    output.write_text(json.dumps(sorted(json.loads((model / "tokenizer.json").read_text()))))


def rank_cache():
    model, output, rank, world = in_preparation()
    require(str(world) == "2" and str(rank) in ("0", "1"), "InvalidRank")
    weights = hashlib.sha256(b"".join(shard.read_bytes() for shard in shards(model))).hexdigest()
    (partial := output / f".rank{rank}of2.partial").write_text(weights)
    time.sleep(json.loads((model / "config.json").read_text()).get("standin_seconds", 0))
    partial.rename(output / f"rank{rank}of2-{'0' * 20}.bin")


def load(rank, model, cache, kit, engram, token_map, rdma):
    """Returns what stands for the weights."""
    require(len(files := list(Path(cache).glob(f"rank{rank}of2-*.bin"))) == 1, "NoRankCache")
    require(all(Path(kit, name).is_file() for name in KIT), "NoKit")
    require(all(Path(engram, name).is_file() for name in ENGRAM), "FileNotFound: Engram")
    require(json.loads(Path(token_map).read_text()), "an empty token map")
    require(Path(model, "config.json").is_file() and shards(Path(model))[-1].read_bytes(), "FileNotFound: vision")
    require(ENV["NCCL_SOCKET_IFNAME"] in dict(socket.if_nameindex()).values(), "no such interface")
    require(rdma == ENV["NCCL_IB_HCA"], "TensorFold and NCCL are given different devices")
    require(ENV["NCCL_IB_GID_INDEX"].isdigit() and ENV["TF_RDMA_GID_INDEX"] == ENV["NCCL_IB_GID_INDEX"], "bad GID")
    require(ENV["TF_DS_REPLAY_FLOOR"] in ("0", "1") and ENV["HF_HUB_OFFLINE"] == "1", "a switch is not 0 or 1")
    print(f"rank {rank} has GID index {ENV['TF_RDMA_GID_INDEX']} on {rdma}", flush=True)
    return files[0].read_text()


def lanes():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("model", "cache", "rank", "world", "master", "port", "kit"):
        parser.add_argument(name)
    for flag in ("engram", "token-map", "pool", "streams", "rdma"):
        parser.add_argument(f"--{flag}", required=True)
    for flag in ("drafts", *SWITCHES):
        parser.add_argument(f"--{flag}", required=True, choices=["0", "1"])
    given = parser.parse_args()
    require((given.rank, given.world, given.streams) == ("1", "2", ENV["TF_DS_STREAMS"]), "InvalidRank")
    weights = load(1, given.model, given.cache, given.kit, given.engram, given.token_map, given.rdma)
    shape = {name: vars(given)[name] for name in ("pool", "streams", "drafts", *SWITCHES)} | {"weights": weights}
    for _ in range(300):
        with socket.socket() as line:
            if line.connect_ex((given.master, int(given.port))) == 0:
                line.sendall(json.dumps(shape).encode() + b"\n")
                threading.Event().wait()
        time.sleep(0.1)
    require(False, "ConnectFailed")


def native():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--backend", choices=["cuda"], required=True)
    for flag in ("host", "port", "name", "context", "max-tokens", "temperature", "top-p"):
        parser.add_argument(f"--{flag}", required=True)
    parser.add_argument("--parallel", type=int, choices=range(1, 17))
    parser.add_argument("--top-k", type=int, choices=range(1, 57))
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction, required=True)
    parser.add_argument("--reasoning-effort", choices=["low", "medium", "high", "xhigh"])
    parser.add_argument("--no-drafts", action="store_true")
    parser.add_argument("--api-key-file", required=True)
    if sys.argv[1:] == ["capabilities", "--json"]:
        flags = {flag: {"values": list(each.choices or [])} for each in parser._actions for flag in each.option_strings}
        return print(json.dumps({"serve": {"flags": flags}}))
    given = parser.parse_args()
    require(not (template := given.model / "chat_template.jinja").is_symlink(), "the template is not a real copy")
    require("in pieces" in template.read_text(), "the pack's own template is served")
    require(ENV["TENSORFOLD_CUDA_KERNELS"] == f"{ENV['TF_DS_KIT']}/aot" and ENV["TF_TP_WORLD"] == "2", "NoKit")
    require(ENV["TF_DS_STREAMS"] == str(given.parallel) and "TF_DS_POOL" not in ENV, "the ranks would hang")
    folders = (ENV[f"TF_DS_{name}"] for name in ("RANK_CACHE", "KIT", "ENGRAM", "TOKEN_MAP"))
    shape = {"weights": load(0, given.model, *folders, ENV["TF_RDMA_DEVICES"]), "pool": given.context}
    shape |= {"streams": str(given.parallel), "drafts": str(int(not given.no_drafts))}
    shape |= {name: ENV[f"TF_DS_{variable}"] for name, variable in SWITCHES.items()}
    with socket.create_server((ENV["TF_TP_MASTER"], int(ENV["TF_TP_PORT"]))) as listener:
        theirs = listener.accept()[0].makefile().readline()
    require(theirs and json.loads(theirs) == shape, f"the ranks would hang: {theirs} against {shape}")
    print(f"serving weights {shape['weights']}", flush=True)
    flags = ["--port", given.port, "--name", given.name, "--api-key-file", given.api_key_file]
    os.execv("/standin_engine.py", ["standin_engine.py", *flags])


PROGRAMS = {
    "/opt/tensorfold/native/bin/tensorfold-native": native,
    "/opt/tensorfold/bin/tf-dsv41-lanes": lanes,
    "/opt/tensorfold/bin/tf-dsv41-rank-cache": rank_cache,
    "/opt/tensorfold/tools/inputs/make_token_map.py": make_token_map,
    "/opt/tensorfold/tools/inputs/make_rope.py": make_rope,
    "/opt/tensorfold/tools/inputs/make_bias_vl.py": make_bias_vl,
}

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # A container's first process has no default action.
    PROGRAMS[sys.argv[0]]()

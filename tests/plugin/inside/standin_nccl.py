"""A stand-in for NCCL, which refuses two ranks on one GPU. Tensors go through the host, which rules out graphs."""

import os

import torch
from torch import distributed
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.platforms import current_platform

FLAGS = ["--distributed-executor-backend", "external_launcher", "--disable-custom-all-reduce", "--enforce-eager"]


def of_every_rank(communicator, tensor):
    tensors = [None] * communicator.world_size
    distributed.all_gather_object(tensors, tensor.cpu().clone(), communicator.cpu_group)
    return [each.to(tensor.device) for each in tensors]


def all_reduce(communicator, tensor):
    return torch.stack(of_every_rank(communicator, tensor)).sum(0)


def all_gather(communicator, tensor, dim=-1, sizes=None):
    return torch.cat(of_every_rank(communicator, tensor), dim)


def install():
    """For a process with torchrun's variables. Gives the engine's flags."""
    os.environ |= {"VLLM_DISABLE_PYNCCL": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    type(current_platform).dist_backend = "gloo"
    CudaCommunicator.all_reduce = all_reduce
    CudaCommunicator.all_gather = CudaCommunicator.all_gatherv = all_gather
    return [*FLAGS, "--tensor-parallel-size", os.environ["WORLD_SIZE"]]

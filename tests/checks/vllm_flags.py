"""Runs in `vllm_source.VllmProcess`."""

from tests.bed.vllm_source_calls import _serve_parser


def of_serve():
    return list(_serve_parser()._subparsers._group_actions[0].choices["serve"]._option_string_actions)

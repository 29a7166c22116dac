"""The other end of `vllm_source.VllmProcess`."""

import contextlib
import dataclasses
import functools
import gc
import io
import json
import os
import pickle
import pkgutil
import sys
import traceback
from types import SimpleNamespace


@functools.cache
def _serve_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    ServeSubcommand().subparser_init((parser := FlexibleArgumentParser()).add_subparsers(dest="subparser"))
    return parser


def serve_namespace(argv):
    from vllm.entrypoints.cli.serve import ServeSubcommand

    parser = _serve_parser()
    try:
        with contextlib.redirect_stderr(complaint := io.StringIO()):
            namespace = parser.parse_args(["serve", *argv])
    except SystemExit:
        raise ValueError(complaint.getvalue().rpartition("error: ")[2].strip()) from None
    ServeSubcommand().validate(namespace)
    return namespace


def parse_serve_arguments(argv):
    def plain(value):
        return vars(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else str(value)

    return json.loads(json.dumps(vars(serve_namespace(argv)), default=plain, skipkeys=True))


def streams_with_a_graph(streams, drafts, mode, compilation):
    """By vLLM's own sizing, on a configuration that has only what that reads."""
    from vllm.config import CompilationConfig, VllmConfig

    class Bare(VllmConfig):
        num_speculative_tokens, speculative_config = drafts, None

    config = object.__new__(Bare)
    config.model_config, config.performance_mode = SimpleNamespace(enforce_eager=False), mode
    config.scheduler_config = SimpleNamespace(max_num_seqs=streams, max_num_batched_tokens=8192)
    config.compilation_config = CompilationConfig(cudagraph_mode="FULL_AND_PIECEWISE", **compilation)
    config._set_cudagraph_sizes()
    return config.compilation_config.max_decode_cudagraph_capture_requests


def answer_calls():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # vLLM logs to standard output
    gc.set_threshold(200_000)  # or it would search all that vLLM imports for garbage, again and again
    from tests.bed import standin_gpu

    standin_gpu.install()
    while sys.stdin.buffer.peek(1):
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            reply = pkgutil.resolve_name(function)(*args, **kwargs), None
        except Exception as error:  # noqa: BLE001 - the caller raises it
            reply = f"{type(error).__name__}: {error}", traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    answer_calls()

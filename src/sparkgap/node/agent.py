"""Answers the head's calls, one JSON line each way, until the connection closes."""

import errno
import json
import sys
from collections.abc import Callable
from typing import Any

from sparkgap.node import CallError, derived, facts, files, images, inspection, network, overlay, runs, software, steps

CALLS: dict[str, Callable[..., Any]] = {
    "facts": facts.read,
    "memory": facts.memory_use,
    **inspection.CALLS,
    "reaches": network.reaches,
    "gid_index": network.gid_index,
    "missing_files": files.missing,
    "holding": files.holding,
    "verify_file": files.verify,
    "receive_file": lambda **file: files.receive(sys.stdin.buffer, **file),
    "build_environment": lambda **spec: software.build_environment(_progress, **spec),
    "image": images.inspect,
    "pull_image": lambda **spec: images.pull(_progress, **spec),
    "build_image": lambda **spec: images.build(_progress, **spec),
    "tag_image": images.tag,
    "made": derived.made,
    "product_record": derived.read_record,
    "expect_product": derived.expect,
    "finish_product": derived.finish,
    "remove_product": derived.remove,
    "gather": derived.gather,
    "fetch": lambda **spec: _fetch(**spec),
    "run_step": lambda **spec: steps.run(_progress, **spec),
    "apply_overlay": lambda **spec: overlay.apply(_progress, **spec),
    "start": runs.start,
    "poll": runs.poll,
    "read_log": runs.read_log,
    "stop": runs.stop,
    "forget": runs.forget,
}


def _send(**message: object) -> None:
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


def _progress(line: str) -> None:
    _send(progress=line)


def _fetch(**spec: str) -> None:
    from sparkgap.node import fetching  # urllib is slow to import, and every connection would pay for it

    fetching.fetch(**spec)


def serve() -> None:
    # The line break ends whatever a login script printed.
    sys.stdout.write("\n")
    _send(sparkgap="ready")
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            _send(result=CALLS[request["call"]](**request["arguments"]))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                _send(error={"cause": "its disk is full.", "fix": "make room and try again; finished work is kept."})
            else:
                _send(error={"cause": f"{error}.", "fix": "check that folder's permissions and free space."})
            return  # Part of a file may still be on its way, and is no call.
        except CallError as refusal:
            _send(error=vars(refusal))
            return

"""Sums up a hub model by range requests: a Checkpoint on standard input, one JSON object on standard output."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from sparkgap.checkpoint.contents import summarise
from sparkgap.checkpoint.files import Checkpoint


def fetch_start(checkpoint: Checkpoint, name: str, count: int) -> bytes:
    url = hf_hub_url(checkpoint.model, name, revision=checkpoint.revision)
    headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    received = bytearray()
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=15) as reply:
        hf_raise_for_status(reply)
        for piece in reply.iter_bytes():
            received += piece
            # A mirror may ignore the range, and begin to send the whole shard.
            if len(received) > count:
                break
    if len(received) < count:
        raise ConnectionError(f"the hub sent only a part of {name}")
    return bytes(received[:count])


def main() -> None:
    checkpoint = Checkpoint.model_validate_json(sys.stdin.buffer.read())
    sizes = {file.name: file.size for file in checkpoint.files}
    try:
        contents = summarise(sizes, lambda name, count: fetch_start(checkpoint, name, count), ThreadPoolExecutor(8).map)
        print(json.dumps({"contents": contents.model_dump()}))
    except errors.GatedRepoError:
        print(json.dumps({"gated": True}))
    except Exception as error:  # noqa: BLE001 - its HTTP library, and so its errors, differ by version
        print(json.dumps({"failed": str(error).strip().partition("\n")[0][:200] or type(error).__name__}))


if __name__ == "__main__":
    main()

import hashlib
import io

import pytest

from sparkgap.node import CallError, files

BLOB = hashlib.sha256(b"weights").hexdigest()


def test_a_short_or_damaged_file_never_appears(tmp_path):
    with pytest.raises(CallError, match="cut off"):
        files.receive(io.BytesIO(b"weight"), f"{tmp_path}/snapshots/commit", "model.safetensors", 7, None, BLOB)
    assert not files.receive(io.BytesIO(b"wEights"), f"{tmp_path}/snapshots/commit", "model.safetensors", 7, None, BLOB)
    assert not files.receive(io.BytesIO(b"wEights" + BLOB.encode()), str(tmp_path), "own", 7, 1000, "")
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_a_file_of_the_same_size_and_another_time_is_missing(tmp_path):
    files.receive(io.BytesIO(b"weights" + BLOB.encode()), str(tmp_path), "sub/w", 7, 1000, "")
    assert files.missing(str(tmp_path), [{"name": "sub/w", "size": 7, "modified": 1000}]) == []
    assert files.missing(str(tmp_path), [{"name": "sub/w", "size": 7, "modified": 2000}]) == ["sub/w"]

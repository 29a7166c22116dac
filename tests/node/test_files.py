import hashlib
import io
import subprocess
from unittest.mock import patch

import pytest

from sparkgap.checkpoint.files import from_folder
from sparkgap.node import files
from sparkgap.node.calls import CallError
from sparkgap.node.partial import ModelFile

BLOB = hashlib.sha256(b"weights").hexdigest()


def receive(content, folder, file):
    with patch("sys.stdin", io.TextIOWrapper(io.BytesIO(content))):
        return files.receive(str(folder), file)


def test_a_short_or_damaged_file_never_appears(tmp_path):
    from_hub = tmp_path / "snapshots/commit", ModelFile("model.safetensors", 7, BLOB)
    with pytest.raises(CallError, match="cut off"):
        receive(b"weight", *from_hub)
    assert not receive(b"wEights", *from_hub)
    assert not receive(b"wEights" + BLOB.encode(), tmp_path, ModelFile("own", 7, modified=1000))
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_a_file_of_the_same_size_and_another_time_is_missing(tmp_path):
    received, later = ModelFile("sub/w", 7, modified=1000), ModelFile("sub/w", 7, modified=2000)
    receive(b"weights" + BLOB.encode(), tmp_path, received)
    assert files.missing(str(tmp_path), [received, later]) == [later]


def test_a_model_that_another_program_has_read_is_evicted_from_the_page_cache(tmp_path):
    (blob := tmp_path / "blob").write_bytes(bytes(2**20))
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.safetensors").symlink_to(blob)
    subprocess.run(["sync", blob], check=True)

    def cached_bytes():
        return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output", "RES", blob]))

    assert cached_bytes() == 2**20
    files.evict([str(tmp_path / "snapshot")])
    assert cached_bytes() == 0


def test_folders_that_were_moved_to_another_disk_are_named_for_a_container(tmp_path):
    for name in ("disk/blobs", "disk/draft", "repository/snapshots/commit", "own"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "repository/blobs").symlink_to("../disk/blobs")
    place = files.SourceFiles(str(tmp_path / "repository/snapshots/commit"), [ModelFile("w", 7, BLOB)])
    assert files.survey(place).linked_folders == [str(tmp_path / "disk/blobs")]
    (tmp_path / "disk/draft/w").touch()
    (tmp_path / "own/draft").symlink_to(tmp_path / "disk/draft")
    assert from_folder(str(tmp_path / "own"), []).linked_folders == [str(tmp_path / "disk/draft")]

import hashlib
import os
from pathlib import Path

import pytest

from sparkgap.node import derived
from tests.node.test_files import receive


@pytest.fixture
def made(tmp_path):
    folder = tmp_path / "head/out"
    (tmp_path / "elsewhere").write_text("far")
    with derived.making(str(folder), "image 1") as partial:
        for name in ("bin", "empty"):
            (partial / name).mkdir()
        (partial / "bin/run").write_text("code")
        (partial / "bin/run").chmod(0o700)
        for name, target in {"tools": "bin", "latest": folder / "bin/run", "far": tmp_path / "elsewhere"}.items():
            (partial / name).symlink_to(target)
    return str(folder)


def test_a_workers_copy_has_the_heads_programs_links_and_folders_and_nothing_stale(made, tmp_path):
    copy, record = tmp_path / "worker/out", derived.read_record(made)
    copy.mkdir(parents=True)
    (copy / "stale.bin").write_text("from another image")
    assert [file.name for file in derived.begin_copy(str(copy), record)] == ["bin/run", "far"]
    for file in record.files:
        content = Path(made, file.name).read_bytes()
        assert receive(content + hashlib.sha256(content).hexdigest().encode(), copy, file)
    assert not derived.made({str(copy): ""})
    derived.finish_copy(str(copy), record)
    assert derived.made({str(copy): "image 1"})
    assert sorted(os.listdir(copy)) == ["bin", "empty", "far", "latest", "tools"]
    assert os.access(copy / "tools/run", os.X_OK) and (copy / "latest").resolve() == copy / "bin/run"
    assert not (copy / "far").is_symlink()


def test_another_image_or_a_changed_file_makes_a_folder_unfinished(made):
    assert [bool(derived.made({made: image})) for image in ("image 1", "", "image 2")] == [True, True, False]
    Path(made, "bin/run").write_text("cut")
    assert not derived.made({made: ""})


def test_an_edit_is_kept_when_its_folder_is_made_again(made):
    Path(made, "bin/run").write_text("my edit")
    with derived.making(made):
        pass
    assert [path.read_text() for path in Path(made).parent.glob("sparkgap-replaced/*/out/bin/run")] == ["my edit"]


def test_a_link_must_lead_to_a_source_or_to_a_file_that_a_container_sees(tmp_path):
    folder, old = str(tmp_path / "out"), tmp_path / "hub/snapshots/old"
    old.mkdir(parents=True)
    (old / "shard").touch()
    with derived.making(folder) as partial:
        (partial / "shard").symlink_to(old / "shard")

    def holds(source, cache):
        return bool(derived.made({folder: ""}, [f"{tmp_path}/{cache}/snapshots/{source}"], [f"{tmp_path}/{cache}"]))

    assert [holds("old", "hub"), holds("new", "hub"), holds("old", "copied")] == [True, True, False]
    (old / "shard").unlink()
    assert [holds("old", "hub"), holds("new", "hub")] == [True, False]

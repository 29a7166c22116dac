import json

import pytest

from sparkgap.core.errors import SparkgapError
from sparkgap.core.store import Format
from sparkgap.core.value import Value


class Cache(Value):
    size_mib: int


def rename_size(fields):
    fields["size_kib"] = fields.pop("size")


def to_mib(fields):
    fields["size_mib"] = fields.pop("size_kib") // 1024


CACHE = Format("a cache", Cache.model_validate, [rename_size, to_mib])


@pytest.mark.parametrize(
    "stored", [{"format": 1, "size": 2048}, {"format": 2.0, "size_kib": 2048}, {"format": 3, "size_mib": 2}]
)
def test_every_version_opens_through_the_migrations_after_it_and_the_file_stays(tmp_path, stored):
    (path := tmp_path / "cache.json").write_text(json.dumps(stored))
    assert CACHE.load(path) == Cache(size_mib=2)
    assert json.loads(path.read_text()) == stored


def test_a_file_is_saved_with_its_own_kinds_version(tmp_path):
    CACHE.save(path := tmp_path / "cache.json", Cache(size_mib=2))
    assert json.loads(path.read_text()) == {"format": 3, "size_mib": 2}


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ({"format": 4, "size_mib": 2}, "upgrade sparkgap"),
        ({"format": 1}, "is damaged"),
        ({"format": 1.5}, "no version number"),
        ({"format": 2, "size_kib": None}, "is damaged"),
        ({"format": 3, "size_mib": "two"}, "size_mib: Input should be a valid integer"),
        ({"size_mib": 2}, "names no format"),
    ],
)
def test_a_newer_or_damaged_file_is_refused_with_the_reason(tmp_path, stored, words):
    (path := tmp_path / "cache.json").write_text(json.dumps(stored))
    with pytest.raises(SparkgapError, match=words):
        CACHE.load(path)

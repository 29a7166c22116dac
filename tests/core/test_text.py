"""`json.detect_encoding` is not documented, so these hold it to what users' files need."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import decode, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@given(st.text(st.characters(codec="utf-8")))
def test_text_reads_the_same_however_it_was_saved(encoding, text):
    assert decode(f"a = {text}".encode(encoding)) == f"a = {text}"


def test_another_encoding_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "mine.toml").write_bytes("a = 1\n# café\n".encode("cp1252"))
    with pytest.raises(SparkgapError, match=r"mine\.toml:2: this is not UTF-8"):
        read_text(path)

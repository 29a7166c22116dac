import io
import sys

import pytest

from sparkgap.cli import chat


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_piped_prompt_is_the_text_that_was_saved(encoding, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Où est 東京?".encode(encoding))))
    assert chat._piped() == "Où est 東京?"

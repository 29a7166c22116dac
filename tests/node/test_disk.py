"""The file operations that the head and the nodes share."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from sparkgap.node.disk import write_whole


def test_two_threads_may_replace_one_file_at_once(tmp_path, monkeypatch):
    """They do when a model has two files with the same content."""
    both_written = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(os, "fsync", lambda file: isinstance(file, int) or both_written.wait())
    path, texts = tmp_path / "mark", ["short", "a longer text"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_whole, [path, path], texts))
    assert path.read_text() in texts and list(tmp_path.iterdir()) == [path]

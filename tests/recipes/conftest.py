import os

import pytest


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SPARKGAP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path / "home"))


@pytest.fixture
def write(tmp_path):
    def write(text, name="mine.toml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(path)

    return write

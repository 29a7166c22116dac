import pytest

from sparkgap.cluster.node import Node
from sparkgap.node import removal


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home and a hub cache of this test's own. Node calls run in this process, so any worker is this machine."""

    async def run(self, function, *args):
        return function(*args)

    monkeypatch.setattr(Node, "run", run)
    monkeypatch.setattr(Node, "follow", lambda self, _, *call: run(self, *call))
    monkeypatch.setattr("sparkgap.cluster.ssh.disconnect", lambda _: None)
    monkeypatch.setattr("sparkgap.node.images.STORE_FOLDER", {})  # This machine's own images are not the test's.
    monkeypatch.setattr(removal, "progress", lambda _: None)
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("os.fdatasync", lambda _: None)
    for name, folder in {"SPARKGAP_HOME": "home", "HF_HUB_CACHE": "hub", "XDG_CONFIG_HOME": "config"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "home"

import pytest

from tests.bed.head import Head
from tests.gateway.rig import Rig


@pytest.fixture(scope="session")
def served(tmp_path_factory, warm):
    """The stand-in engine behind a real gateway, under another name than its own."""
    head = Head(tmp_path_factory.mktemp("gateway"), warm=warm)
    head.up(head.standin_recipe(), served_name="served", keepalive_s=0.7)
    yield head
    head.close()


@pytest.fixture
def openai_client(served):
    import openai

    # A read that is silent for this long fails.
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key="sk-of-the-client", max_retries=0, timeout=2)


@pytest.fixture
def anthropic_client(served):
    import anthropic

    return anthropic.Anthropic(base_url=served.url, api_key="sk-of-the-client", max_retries=0, timeout=2)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """For tests under `rig.with_rig`."""
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    (tmp_path / "state").mkdir()
    return Rig

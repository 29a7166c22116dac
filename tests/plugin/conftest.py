import tomllib

import pytest
import torch

from tests.bed.head import CHECKOUT


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")


@pytest.fixture(scope="session")
def plugin_metadata(tmp_path_factory):
    """A folder for PYTHONPATH, in which vLLM finds the project's entry point."""
    folder = tmp_path_factory.mktemp("site")
    entry_points = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := folder / "sparkgap-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: sparkgap\nVersion: 0\n")
    lines = [f"{name} = {target}" for name, target in entry_points["vllm.general_plugins"].items()]
    (info / "entry_points.txt").write_text("\n".join(["[vllm.general_plugins]", *lines]))
    return folder

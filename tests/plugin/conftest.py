import tomllib

import pytest
import torch
from filelock import FileLock

from sparkgap_vllm.synthetic import TINY, Form, write_checkpoint, write_engram
from tests.bed.head import CHECKOUT
from tests.bed.standin_gpu import GB10, HOPPER
from tests.plugin.checkpoints import with_plugin
from tests.plugin.ranks import DSPARK, TABLES_ON_DEVICE, Ranks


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


@pytest.fixture(scope="session")
def ranks(plugin_metadata, tmp_path_factory):
    ranks = Ranks(plugin_metadata, tmp_path_factory.mktemp("meetings"))
    yield ranks
    for process in ranks.processes:
        process.close()


@pytest.fixture(scope="session")
def models(tmp_path_factory, worker_id):
    """Written once for all workers, so no test may change them."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "models"
    with FileLock(folder.with_suffix(".lock")):
        if not (written := folder.with_suffix(".written")).exists():
            for form in Form:
                write_checkpoint(folder / form.value, TINY, form)
            write_engram(folder / "engram", TINY)
            written.touch()
    return folder


@pytest.fixture(scope="session")
def exl3(models):
    return with_plugin(models / "exl3", engram=models / "engram")


@pytest.fixture(scope="session")
def described(ranks, models, exl3):
    ranks.begin(1, "layers:describe", [models / "decoded", *TABLES_ON_DEVICE, *DSPARK])
    ranks.begin(0, "layers:describe", [*exl3, *DSPARK], gpu=HOPPER)
    hopper, stock = ranks.both_results()
    first, second = ranks.two("layers:describe", [*exl3, *DSPARK], gpu=GB10)
    return {"stock": stock, "Hopper": hopper, "first GB10": first, "second GB10": second}

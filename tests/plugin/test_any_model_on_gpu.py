"""Tiny padded models through vLLM's whole engine and the real kernels, with vLLM beside pytest."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.bed.head import CHECKOUT
from tests.plugin import architectures
from tests.plugin.comparison import TOLERANCE, differences

pytestmark = [pytest.mark.gpu, pytest.mark.engine]

SERVED = [architectures.llama, architectures.glm4_moe]


@pytest.fixture(scope="module")
def boots(tmp_path_factory, plugin_metadata):
    """Each pack and its decoded twin, side by side."""
    paths = [CHECKOUT / "src", CHECKOUT, plugin_metadata, *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

    def boot(folder, load_format):
        argv = [sys.executable, "-m", "tests.plugin.inside.any_model_on_gpu", folder / "out.pt", folder, load_format]
        done = subprocess.run(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == 0, done.stdout[-4000:]
        return torch.load(folder / "out.pt")

    with ThreadPoolExecutor(2 * len(SERVED)) as pool:
        started = {}
        for architecture in SERVED:
            architectures.write(folder := tmp_path_factory.mktemp(architecture.__name__), architecture)
            started[architecture] = (
                pool.submit(boot, folder / "exl3", "sparkgap"),
                pool.submit(boot, folder / "decoded", "auto"),
            )
        yield started


@pytest.mark.parametrize("architecture", SERVED)
def test_logits_are_those_of_the_decoded_weights_and_compiled_layers_agree(boots, architecture):
    (found, agreed), (twin, _) = (boot.result() for boot in boots[architecture])
    assert max(differences(found, twin).values()) <= TOLERANCE
    assert len(agreed) == 4 and all(agreed)

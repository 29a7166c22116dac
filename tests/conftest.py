import contextlib
import gc
import os

import pytest
from hypothesis import settings

from tests.bed import hosts
from tests.bed.head import CHECKOUT, Head
from tests.bed.warm import Warm

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("repeatable")
# The settings of whoever runs the tests must not reach them.
for variable in [name for name in os.environ if name.startswith("SPARKGAP_") and name != "SPARKGAP_KERNEL_CACHE"]:
    del os.environ[variable]
# Workers share the cores, and torch's threads would spin while they wait for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # for an engine that is given more threads
# Each worker imports torch as it collects, and would search its objects for garbage again and again.
gc.set_threshold(100_000)
# These groups start first, so that no core idles at the end while one of them finishes.
LONGEST_FIRST = ["test_vllm_two_hosts", "test_starter", "ranks", "test_rehearsal_on_vllm", "test_drafts"]
LONGEST_FIRST += ["test_on_vllm", "test_two_models", "test_tensorfold", "test_soak", "test_whole_engine"]
LONGEST_FIRST += ["test_agents", "test_vllm_clients", "test_prompts", "test_containers"]
LONGEST_FIRST += ["gateway", "upgrade", "page", "rehearsals"]


@pytest.hookimpl(tryfirst=True)  # before `-m` and xdist read the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker("external")
        if item.get_closest_marker("engine"):
            item.add_marker(pytest.mark.xdist_group(engine_group(item)))
    items.sort(key=turn)


def engine_group(item):
    """Tests that share a process or a boot go to one worker."""
    if "ranks" in item.fixturenames:
        return "ranks"
    return folder if (folder := item.path.parent.name) in ("checks", "recipes") else item.path.stem


def turn(item):
    group = (mark := item.get_closest_marker("xdist_group")) and mark.args[0]
    return LONGEST_FIRST.index(group) if group in LONGEST_FIRST else len(LONGEST_FIRST)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if os.environ.get("CI") and report.skipped and not any(map(item.get_closest_marker, ("gpu", "external"))):
        report.outcome, report.longrepr = "failed", f"only `gpu` and `external` tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def warm():
    with contextlib.closing(Warm()) as server:
        yield server.run


@pytest.fixture
def warm_unless_real(request):
    """Tests of a real engine, of a GPU or of memory start the command as a user does."""
    real = any(map(request.node.get_closest_marker, ("engine", "alone", "gpu")))
    return None if real else request.getfixturevalue("warm")


@pytest.fixture
def head(tmp_path, warm_unless_real):
    """The `sparkgap` command on this machine, with a state folder and a port of its own."""
    head = Head(tmp_path / "head", warm=warm_unless_real)
    yield head
    head.close()


@pytest.fixture(scope="session")
def shared():
    """Other people's files, which are not ours to publish. A test that asks for them is marked `external`."""
    if not (folder := CHECKOUT.parent / "shared").is_dir():
        pytest.skip("other people's recipes are not beside this checkout")
    return folder


@pytest.fixture
def bed(tmp_path):
    """Two hosts with real sshd. The worker cannot read anything under `tmp_path`."""
    if reason := hosts.why_not():
        pytest.skip(reason)
    with hosts.Bed(tmp_path / "bed", 2, private=[tmp_path], sshd_settings=hosts.QUICK_LOGIN) as bed:
        yield bed


@pytest.fixture
def cluster(bed, tmp_path, warm_unless_real):
    """The `sparkgap` command on the bed's head."""
    head = bed.head(tmp_path / "cluster", warm_unless_real)
    yield head
    head.close()

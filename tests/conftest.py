import os

import pytest
from hypothesis import settings

from tests.bed import hosts
from tests.bed.head import CHECKOUT, Head

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("repeatable")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if os.environ.get("CI") and report.skipped and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture
def head(tmp_path):
    """The `sparkgap` command on this machine, with a state folder and a port of its own."""
    head = Head(tmp_path / "head")
    yield head
    head.close()


@pytest.fixture(scope="session")
def shared():
    if not (folder := CHECKOUT.parent / "shared").is_dir():
        pytest.skip("other people's recipes and logs are not beside this checkout")
    return folder


@pytest.fixture
def bed(tmp_path):
    """Two hosts with real sshd. The worker cannot read anything under `tmp_path`."""
    if reason := hosts.why_not():
        pytest.skip(reason)
    with hosts.Bed(tmp_path / "bed", 2, private=[tmp_path]) as bed:
        yield bed


@pytest.fixture
def cluster(bed, tmp_path):
    """The `sparkgap` command on the bed's head."""
    head = bed.head(tmp_path / "cluster")
    yield head
    head.close()

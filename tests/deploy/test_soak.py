import pytest

from benchmarks.soak import soak
from tests.bed import hosts


@pytest.mark.engine  # A whole deployment on two hosts, for minutes.
def test_a_minute_of_faults_and_bad_clients_leaves_the_server_whole(tmp_path):
    if reason := hosts.why_not():
        pytest.skip(reason)
    result = soak(tmp_path, seconds=60, seed=1)
    assert result["problems"] == []
    assert {"kill_a_rank", "drop_the_link", "fill_a_disk_and_kill_a_rank"} <= result["faults"].keys()
    assert {"agent: answered", "stranger: refused with 401"} <= result["visits"].keys()

"""The supervisor's rules, with no server."""

import asyncio
import math
import os
import stat
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sparkgap.cli.status import _text
from sparkgap.cli.terminal import TerminalUi
from sparkgap.cluster.node import HEAD, Node
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError, Unreachable, UsageError
from sparkgap.deploy import boot, up
from sparkgap.deploy.beside import fit_in
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.gateway.admission import Admission, Usage
from sparkgap.gateway.route import Route, Traffic
from sparkgap.node import disk, processes
from sparkgap.node.runs import Exit
from sparkgap.plan.gateway_only import can_keep_ranks
from sparkgap.plan.planner import make_plan
from sparkgap.state import boot_list, marks, systemd
from sparkgap.state.deployment import Deployment
from sparkgap.state.records import PROTOCOL, Order, State
from sparkgap.state.status import stored_status
from sparkgap.supervisor import log
from sparkgap.supervisor.growth import MemoryGrown, watch_growth
from sparkgap.supervisor.manager import Manager
from sparkgap.supervisor.ranks import RankGroup
from sparkgap.supervisor.reporter import Reporter
from sparkgap.supervisor.service import Service

GIB = 2**30


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


@pytest.fixture
def survey(head):
    """Returns the survey of a small recipe, with these settings."""

    def survey(*assignments, args=(), **keys):
        spec = LaunchSpec.of(Request.of(head.standin_recipe(*args, **keys), list(assignments)))
        return asyncio.run(survey_stock_sparks(spec, Deployment()))

    return survey


def group_of(plan):
    return RankGroup(Deployment(), Deployment().launch("1"), plan, [Node(0, HEAD)])


@pytest.mark.parametrize(
    ("args", "change", "kept"),
    [
        *(((), each, True) for each in ("host=0.0.0.0", "port=9000", "api_key=on", "hold_s=5", "stall_s=5")),
        (["{served_name}"], "served_name=other", True),
        (["{stall_s}"], "stall_s=5", False),
        ((), "memguard_gib=3", False),
    ],
)
def test_only_settings_that_no_rank_depends_on_spare_a_boot(survey, args, change, kept):
    running, changed = make_plan(survey(args=args)), survey(change, args=args)
    assert can_keep_ranks(running, changed, make_plan(changed)) is kept
    edited = survey(change, args=[*args, "--more"])
    assert not can_keep_ranks(running, edited, make_plan(edited))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["host=0.0.0.0"], "on every address (0.0.0.0); clients need a key"),
        (["host=::", "api_key=off"], "on every address (::); open to anyone, with no key"),
        (["hub_token=hunter2"], "'hub_token=(hidden)'"),
    ],
)
def test_status_says_who_can_reach_the_server_and_what_was_set(survey, settings, words):
    plan = make_plan(survey(*settings, args=["{hub_token}"], settings={"hub_token": ""}))
    assert words in _text(stored_status(State(phase="ready", supervisor=processes.identify(os.getpid())), plan))


@pytest.mark.parametrize(
    ("image", "code", "words"),
    [("org/image", 137, "killed by signal 9"), ("org/image", 128, "status 128"), ("", 137, "status 137")],
)
def test_a_containers_exit_status_is_read_as_a_signal(survey, image, code, words):
    group = group_of(make_plan(survey(docker_image=image)))
    group.monitors[0].status = SimpleNamespace(exit=Exit(code, "", 0, 0))
    assert words in group._failure(group.monitors[0]).cause


def test_a_client_cannot_restart_the_engine_with_the_path_that_it_asks_for(survey):
    group = group_of(make_plan(survey(restart_on=["CudaFailed"])))
    group._scan_log(group.monitors[0].node, '"GET /v1/CudaFailed?a=CudaFailed HTTP/1.1" 404\n')
    assert not group.impaired
    group._scan_log(group.monitors[0].node, "POST /v1/chat/completions: error.CudaFailed\n")
    assert "logged CudaFailed" in group.impaired.cause


@pytest.mark.parametrize(
    ("grown_gib", "room_gib", "busy", "restarts"),
    [
        (1, 0.5, False, True),
        (1, 0.5, True, False),
        (0.1, 0.05, False, False),
        (1, 1.5, False, False),
        (9, 5, False, False),
    ],
)
def test_an_idle_engine_is_restarted_once_it_has_grown_near_the_floor(survey, grown_gib, room_gib, busy, restarts):
    group, traffic = group_of(make_plan(survey("stall_s=0.1"))), Traffic()
    traffic.last_request = time.monotonic() + (60 if busy else -60)

    async def grow():
        available = int((group.plan.common.memguard_gib + room_gib) * GIB)
        group.monitors[0].status = SimpleNamespace(held_bytes=100 * GIB, available_bytes=available)
        watch = asyncio.ensure_future(watch_growth(group, traffic))
        await asyncio.sleep(0)
        group.monitors[0].status.held_bytes += int(grown_gib * GIB)
        await asyncio.wait([watch], timeout=5 if restarts else 0.15)
        return watch.done() and isinstance(watch.exception(), MemoryGrown)

    assert asyncio.run(grow()) is restarts


def test_a_watcher_with_a_fault_of_its_own_starts_again_and_a_real_failure_passes(monkeypatch):
    monkeypatch.setattr(log, "RETRY_S", 0)
    errors = [KeyError("a bug"), OSError(24, "Too many open files"), SparkgapError("the rank ended")]

    async def watch():
        raise errors.pop(0)

    with pytest.raises(SparkgapError, match="the rank ended"):
        asyncio.run(log.persisting(watch))


FLOOD = """
import logging, pathlib, sys
from sparkgap.supervisor import log
log.write_to(pathlib.Path(sys.argv[1]))
for _ in range(600):
    logging.getLogger("aiohttp.server").error("x" * 60_000)
print("the last word", file=sys.stderr)
"""


def test_the_supervisors_log_is_bounded_and_private(tmp_path):
    (path := tmp_path / "supervisor.log").touch(0o644)
    subprocess.run([sys.executable, "-c", FLOOD, path], check=True)
    files = [each.stat() for each in tmp_path.glob("supervisor.log*")]
    assert [(stat.S_IMODE(each.st_mode), each.st_size < 1.01 * log.FILE_BYTES) for each in files] == [(0o600, True)] * 2
    assert path.read_text().endswith("the last word\n")


def test_a_stored_file_reaches_the_disk_before_its_name_does(tmp_path, monkeypatch):
    path, synced = tmp_path / "state.json", []

    def fsync(file):
        synced.append(
            (stat.S_ISDIR((found := os.fstat(file if isinstance(file, int) else file.fileno())).st_mode), path.exists())
        )
        assert found.st_size

    monkeypatch.setattr(os, "fsync", fsync)
    disk.write_whole(path, "{}")
    assert synced == [(False, False), (True, True)]


def test_the_unit_follows_a_restart_and_keeps_the_users_own_lines(monkeypatch):
    monkeypatch.setattr(systemd, "_systemctl", lambda *_: [])
    first = Request(recipe="my recipe", given={"context": "1111"}, environment={"port": "9000"})
    second = Request(
        recipe="my recipe", given={"context": "3333", "served_name": '\\1 "$x'}, environment={"host": "::"}
    )
    assert (systemd.follow("default", first), systemd.difference("default", first)) == (False, "")
    systemd.install({"default": first})
    systemd.unit_path().write_text(edited := systemd.unit_path().read_text() + "# mine\n")
    assert (systemd.follow("default", first), systemd.difference("default", first)) == (False, "")
    assert not systemd.follow("default", second.model_copy(update={"recipe": "other"}))
    assert "serves another launch" in systemd.difference("default", second)
    assert systemd.unit_path().read_text() == edited

    assert systemd.follow("default", second)
    lines = sorted((systemd.unit_text(second) + "# mine\n").splitlines())
    assert sorted(systemd.unit_path().read_text().splitlines()) == lines
    monkeypatch.setenv("SPARKGAP_HOME", "/another/deployment")
    assert (systemd.follow("default", first), systemd.difference("default", first)) == (False, "")


def test_a_second_model_joins_the_unit_which_keeps_the_first_ones_request(monkeypatch):
    monkeypatch.setattr(systemd, "_systemctl", lambda *_: [])
    first = Request(recipe="starter", given={"served_name": '\\x41 "$$x" %%\n'}, environment={"port": "9000"})
    second = Request(recipe="starter", given={"port": "1234", "api_key": "off"})
    systemd.install({"default": first})
    assert "does not serve this model" in systemd.difference("extra", second)
    assert not systemd.follow("extra", second)
    systemd.install({"extra": second} | systemd.listed())
    assert list(systemd.listed().items()) == [("default", first), ("extra", second)]
    common = asyncio.run(boot.spec_of("extra", boot_list.load())).common
    assert (common.port, common.api_key) == (9000, "auto")
    assert systemd.follow("extra", changed := second.without(["port"]))
    assert systemd.listed() == {"default": first, "extra": changed}


def test_a_named_launch_takes_the_workers_with_most_room_in_their_order(head, monkeypatch):
    async def memory(node, _call):
        """A STAND-IN: the test bed's hosts all share one memory."""
        if node.host == "away":
            raise Unreachable("It does not answer.")
        return SimpleNamespace(available_bytes={"full": 1, "roomy": 8, "empty": 9}[node.host])

    monkeypatch.setattr(Node, "run", memory)
    spec = LaunchSpec.of(Request.of(head.standin_recipe(required_nodes=3), ["workers=away,full,roomy,empty"]))
    assert asyncio.run(fit_in(spec, Deployment.named("extra"))).hosts[1:] == ["roomy", "empty"]
    assert asyncio.run(fit_in(spec, Deployment())) == spec


@pytest.mark.parametrize("name", ["", "..", "a/b", "-x", "a b", "a\n", "é", "x" * 41])
def test_a_name_is_a_plain_word(name):
    with pytest.raises(UsageError, match="is not a name"):
        Deployment.named(name)


@pytest.mark.parametrize("doing", ["Starting the ranks", ""])
def test_memory_that_a_starting_neighbour_takes_is_blamed_on_no_prompt_and_is_no_growth(survey, doing):
    group, other = group_of(plan := make_plan(survey())), Route("other", None, lambda: SimpleNamespace(doing=doing))
    route, (monitor,) = Route("default", Admission(plan.common, 1), None), group.monitors
    reporter = Reporter(Deployment(), State(phase="ready", pids=[1]))
    service = Service(Deployment(), Order(id="", plan=plan), reporter, route, {"default": route, "other": other})

    def poll(held_gib):
        memory = {"held_bytes": held_gib * GIB, "usable_bytes": (100 - held_gib) * GIB}
        monitor.record(SimpleNamespace(pid=1, exit=None, dips=0, **memory), 0)
        service._note_status(group, monitor)

    async def prompts():
        poll(50)
        monitor.least_held = 50 * GIB
        for tokens, held_gib in ((4000, 50), (16_000, 60)):
            async with route.admission.admit(Usage(tokens), None):
                poll(held_gib)
            route.admission._end_busy_period()

    asyncio.run(prompts())
    assert (route.admission.limit() == math.inf, monitor.least_held) == (
        (True, 60 * GIB) if doing else (False, 50 * GIB)
    )


def test_a_command_does_not_wait_for_ever_for_a_supervisor_that_cannot_read_its_order(survey, monkeypatch):
    monkeypatch.setattr(up, "ORDER_TAKEN_S", 0)
    Deployment().write_state(State(phase="ready", order="earlier", supervisor=processes.identify(os.getpid())))
    order = Deployment().place_order(make_plan(survey()), adopt=False)
    with pytest.raises(SparkgapError, match="does not take this launch"):
        asyncio.run(up.wait_until_ready(order, Deployment(), TerminalUi(), placed=True))


def test_a_first_start_is_shown_as_starting_though_only_its_marks_were_written(survey):
    deployment = Deployment(name="x")
    order = deployment.place_order(make_plan(survey()), adopt=False)
    marks.write(deployment.folder, State(supervisor=processes.identify(os.getpid())))
    Manager(deployment, order, Mock())._reporter.repair()
    assert (deployment.state().phase, deployment.state().protocol) == ("starting", PROTOCOL)

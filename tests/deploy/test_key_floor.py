"""No stored launch weakens the gateway's key. The commands run in this process, up to the start of the ranks."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from sparkgap.deploy.beside import fit_in
from sparkgap.state import boot_list, systemd
from sparkgap.state.deployment import Deployment
from sparkgap.supervisor.shared_gateway import SharedGateway
from tests.checks.cases import desk, home  # noqa: F401


class Started(BaseException):
    pass


@pytest.fixture
def key_after(desk, monkeypatch):  # noqa: F811
    """Both deployments last ran with `off`; the gateway then had `on`, and was stopped."""

    async def up(spec, deployment, *_, **__):
        raise Started((await fit_in(spec, deployment)).common.api_key)

    def key_after(*command):
        with pytest.raises(Started) as started:
            desk.run(*(recipe if word == "RECIPE" else word for word in command), status=0)
        return str(started.value)

    monkeypatch.setenv("XDG_CONFIG_HOME", str(desk.folder / "config"))
    monkeypatch.setattr("sparkgap.deploy.up.up", up)
    monkeypatch.setattr("sparkgap.cli.service.up", up)
    monkeypatch.setattr("sparkgap.cli.launch.follow_until_stopped", lambda *_, start, every: start)
    monkeypatch.setattr("sparkgap.state.systemd._systemctl", lambda *_: [])
    monkeypatch.setattr("sparkgap.gateway.server.Gateway.listen", AsyncMock())
    plan = desk.case(recipe := desk.recipe(required_nodes=1), settings=["api_key=off"]).plan
    for each in (Deployment(), Deployment(name="x")):
        each.place_order(plan, adopt=False)
        each.remember_working(plan, [])
    systemd.install({"default": plan.request})
    boot_list.save({"x": plan.request})
    gateway = SharedGateway(Deployment().home)
    gateway.routes["default"] = Mock()
    asyncio.run(gateway.configure("default", plan.with_settings({"api_key": "on"})))
    return key_after


UNIT = ("up", "RECIPE", "--foreground", "--yes", "--set", "api_key=off")


def test_a_stored_launch_keeps_the_key_that_the_gateway_last_had(key_after):
    stored = [("restart", "--name=x"), ("restart", "starter"), ("rollback", "--name=x", "--yes"), ("service", "run")]
    assert [key_after(*command) for command in [*stored, UNIT]] == ["on"] * 5


def test_the_user_can_weaken_it(key_after, desk):  # noqa: F811
    assert key_after("restart", "--name=x", "--set=api_key=off") == "off"
    assert key_after("restart", "--unset=api_key") == "auto"
    assert key_after("up", "RECIPE", "--set=api_key=off") == "off"
    assert key_after("restart") == "on"  # None of those reached the gateway.
    desk.run("init", "--set=api_key=auto", status=0)
    assert key_after("restart") == "auto"
    desk.run("service", "install", "--set=api_key=off", status=0)
    assert key_after(*UNIT) == "off"

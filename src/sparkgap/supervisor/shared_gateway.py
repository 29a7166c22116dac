"""The one gateway that all deployments are served through, and whose settings decide its address and key."""

import asyncio
from pathlib import Path

from sparkgap.gateway.route import Route
from sparkgap.gateway.server import Gateway
from sparkgap.plan.launch import Plan
from sparkgap.recipes.common import ACCESS_SETTINGS, DEFAULT_NAME
from sparkgap.recipes.setting import Scalar
from sparkgap.state import key_floor
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import client_key
from sparkgap.state.status import abilities_of
from sparkgap.supervisor.log import surviving
from sparkgap.supervisor.reporter import Reporter


class SharedGateway:
    def __init__(self, home: Path) -> None:
        self._home = home
        self.routes: dict[str, Route] = {}
        self._reporters: dict[str, Reporter] = {}
        self._gateway = Gateway(self.routes, home)
        self._gateway.stopped_models.update(each.state().model for each in Deployment(home).all())
        self._access: dict[str, Scalar] = {}
        self._moving = asyncio.Lock()

    def add(self, route: Route, reporter: Reporter) -> None:
        self._gateway.stopped_models.discard(reporter.state.model)
        self.routes[route.name], self._reporters[route.name] = route, reporter

    def remove(self, name: str) -> None:
        self._gateway.stopped_models.update(self.routes.pop(name).names)
        del self._reporters[name]

    async def configure(self, name: str, plan: Plan) -> None:
        """Takes a deployment's settings. If the address cannot be had, it raises and nothing changes."""
        async with self._moving:
            if name == DEFAULT_NAME or len(self.routes) == 1 or not self._access:
                await self._gateway.listen(plan.common, client_key(plan))
                self._access = {setting: plan.settings[setting] for setting in ACCESS_SETTINGS}
                with surviving("record the key setting"):
                    key_floor.write(self._home, plan.common.api_key)
        self.routes[name].planned_name, self.routes[name].admission.settings = plan.served_name, plan.common
        with surviving("read the model's configuration"):
            self.routes[name].abilities = abilities_of(plan)
        for reporter in self._reporters.values():
            if reporter.state.access != self._access:
                reporter.update(access=self._access)

    async def shut_down(self) -> None:
        await self._gateway.shut_down()

"""The resident process on the head. It holds the gateway, and a `Manager` for each deployment that it is handed."""

import asyncio
import os
import signal
from pathlib import Path

from sparkgap.cluster import ssh
from sparkgap.state.deployment import Deployment
from sparkgap.supervisor.log import surviving
from sparkgap.supervisor.manager import ORDER_POLL_S, Manager
from sparkgap.supervisor.shared_gateway import SharedGateway


class Supervisor:
    def __init__(self, home: Path) -> None:
        self._home, self._gateway = home, SharedGateway(home)
        self._managers: dict[Manager, asyncio.Task[None]] = {}
        self._ended_orders: set[str] = set()  # A full disk can leave this process on record after such an order.
        self._workers: set[str] = set()
        self._signalled = False

    async def run(self) -> None:
        """Serves until no deployment is left. SIGTERM stops all once live requests have finished; SIGINT at once."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._end, number)
        self._take_new_deployments()
        while self._managers:
            await asyncio.wait(self._managers.values(), timeout=ORDER_POLL_S, return_when=asyncio.FIRST_COMPLETED)
            if not self._signalled:
                self._take_new_deployments()
            for manager in [each for each, task in self._managers.items() if task.done()]:
                await self._release(manager)

    def _end(self, number: signal.Signals) -> None:
        self._signalled = True
        for manager in self._managers:
            manager.end(drain=number == signal.SIGTERM)

    def _take_new_deployments(self) -> None:
        """A command hands one over by naming this process in its state."""
        with surviving("list the deployments"):
            for deployment in Deployment(self._home).all():
                if deployment.name not in self._gateway.routes:
                    with surviving(f"read the deployment {deployment.name}"):
                        self._take_if_ours(deployment)

    def _take_if_ours(self, deployment: Deployment) -> None:
        order = deployment.order() if deployment.state().supervisor_pid == os.getpid() else None
        if order and order.id not in self._ended_orders:
            manager = Manager(deployment, order, self._gateway)
            self._managers[manager] = asyncio.create_task(manager.run())

    async def _release(self, manager: Manager) -> None:
        with surviving(f"stop {manager.deployment.name}"):
            self._managers.pop(manager).result()
        self._ended_orders.add(manager.order.id)
        self._workers.update(manager.order.plan.hosts[1:])
        if self._managers:
            self._gateway.remove(manager.deployment.name)
        else:
            with surviving("close the gateway"):
                await self._gateway.shut_down()
            with surviving("close the connections"):
                ssh.disconnect(sorted(self._workers))
        manager.sign_off()

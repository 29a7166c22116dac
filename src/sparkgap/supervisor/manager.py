"""Carries out the orders for one deployment, from its first start until it is stopped."""

# ruff: noqa: BLE001 - no exception may end the supervisor

import asyncio
import contextlib
import time

from sparkgap.core.errors import SparkgapError
from sparkgap.gateway.admission import Admission
from sparkgap.gateway.route import Route
from sparkgap.state.deployment import Deployment
from sparkgap.state.records import DRAINING, PROTOCOL, Failure, Order
from sparkgap.supervisor.log import explained, surviving
from sparkgap.supervisor.ranks import unstopped
from sparkgap.supervisor.reporter import Reporter
from sparkgap.supervisor.service import Service
from sparkgap.supervisor.shared_gateway import SharedGateway

ORDER_POLL_S = 0.2
STOPPING = "The model server is being stopped."
STOPPED = "The model server was stopped before it had answered, and is not being restarted."


class Manager:
    def __init__(self, deployment: Deployment, order: Order, gateway: SharedGateway) -> None:
        self.deployment, self.order, self._gateway = deployment, order, gateway
        # Another command may have replaced the order while this process loaded. And of a first state, only the
        # marks may have been written.
        taken = {"order": order.id, "phase": "starting", "protocol": PROTOCOL}
        self._reporter = Reporter(deployment, deployment.state().model_copy(update=taken))
        admission = Admission(order.plan.common, len(order.plan.ranks))
        self._route = Route(deployment.name, admission, lambda: self._service.status())
        self._service = self._service_for(order)
        self._switching = False  # from one order's ranks to the next's
        self._failure: SparkgapError | None = None  # of the first start, which alone ends a manager unasked
        self._unstopped: dict[str, SparkgapError] = {}
        self._ending, self._drains = asyncio.Event(), True
        gateway.add(self._route, self._reporter)

    def _service_for(self, order: Order) -> Service:
        return Service(self.deployment, order, self._reporter, self._route, self._gateway.routes)

    async def run(self) -> None:
        """Serves until the first start fails or it is told to end, and then stops the ranks."""
        self._work = asyncio.create_task(self._start_first())
        while not self._ending.is_set():
            self._reporter.repair()
            with surviving("read the order"):
                self._heed_stop_request()
                if (order := self.deployment.order()) and order.id != self.order.id:
                    await self._carry_out(order)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), ORDER_POLL_S)
        await self._stop()

    def end(self, *, drain: bool) -> None:
        """With `drain`, live requests may finish first. A later call without it ends that wait."""
        self._drains &= drain
        self._ending.set()

    def _heed_stop_request(self) -> None:
        if request := self.deployment.stop_request():
            self.end(drain=request == "drain")

    async def _start_first(self) -> None:
        try:
            await self._gateway.configure(self.deployment.name, self.order.plan)
            await self._service.run()
        except Exception as error:
            if self._service.has_served:
                await self._service.give_up(explained(error))
            else:  # `up` is waiting to show the error, and must leave nothing running.
                self._failure = explained(error)
                self._ending.set()

    async def _carry_out(self, order: Order) -> None:
        try:
            await self._gateway.configure(self.deployment.name, order.plan)
        except Exception as error:
            self._refuse(order, explained(error))
            return
        self.order = order
        if order.adopt and not (self._switching or self._work.done()):
            self._service.change_gateway_settings(order)
            self._reporter.update(order=order.id, refusal=None, event="Changed the gateway's settings.")
            return
        await self._cancel_work()
        self._route.hold()
        self._switching, self._work = True, asyncio.create_task(self._switch(order))
        anew = {"order": order.id, "failure": None, "refusal": None, "restarts": 0}
        self._reporter.update(phase="restarting", doing=DRAINING, event="Restart requested.", **anew)

    def _refuse(self, order: Order, error: SparkgapError) -> None:
        """Goes on with the plan that runs, under the new order's id."""
        self.order = self.order.model_copy(update={"id": order.id})
        with surviving("put the running plan back"):
            self.deployment.save_order(self.order)
        self._reporter.update(order=order.id, refusal=Failure.of(error), event=f"Nothing was changed. {error.cause}")

    async def _switch(self, order: Order) -> None:
        try:
            await self._route.traffic.drain(order.plan.common.drain_s)
            await self._service.stop()
            await self._service.disconnect()
            self._route.admission = Admission(order.plan.common, len(order.plan.ranks))
            self._service, self._switching = self._service_for(order.model_copy(update={"adopt": False})), False
            await self._service.run()
        except Exception as error:
            await self._service.give_up(explained(error))

    async def _cancel_work(self) -> None:
        self._work.cancel()
        await asyncio.gather(self._work, return_exceptions=True)

    async def _stop(self) -> None:
        await self._cancel_work()
        self._reporter.update(phase="stopping", doing=DRAINING)
        self._route.refuse(f"The model server failed to start. {self._failure.cause}" if self._failure else STOPPING)
        deadline = time.monotonic() + self.order.plan.common.drain_s
        while self._drains and self._route.traffic.active and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            self._heed_stop_request()
        self._unstopped = await self._service.stop(STOPPED)
        with surviving("close the connections"):
            await self._service.disconnect()

    def sign_off(self) -> None:
        """Stores how it ended. With no supervisor on record, the deployment is the next command's to change."""
        failure = self._failure or (unstopped(self._unstopped) if self._unstopped else None)
        phase, event = ("failed", self._failure.cause) if self._failure else ("stopped", "Stopped.")
        self._reporter.update(
            event, phase=phase, doing="", supervisor="", access={}, failure=failure and Failure.of(failure)
        )

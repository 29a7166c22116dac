"""The resident process on the head. It holds the gateway's port, carries out orders, and ends when it is told to."""

# ruff: noqa: BLE001 - no exception may end the supervisor

import asyncio
import contextlib
import signal
import time

from sparkgap.cluster import ssh
from sparkgap.core.errors import SparkgapError
from sparkgap.gateway.admission import Admission
from sparkgap.gateway.route import DEFAULT_ROUTE, Route
from sparkgap.gateway.server import Gateway
from sparkgap.plan.launch import Plan
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import client_key
from sparkgap.state.records import DRAINING, Failure, Order
from sparkgap.supervisor.log import explained, surviving
from sparkgap.supervisor.ranks import unstopped
from sparkgap.supervisor.reporter import Reporter
from sparkgap.supervisor.service import Service

ORDER_POLL_S = 0.2
STOPPING = "The model server is being stopped."
STOPPED = "The model server was stopped before it had answered, and is not being restarted."


class Supervisor:
    def __init__(self, deployment: Deployment, order: Order) -> None:
        self._deployment, self._order = deployment, order
        # Another command may have replaced the order while this process loaded.
        self._reporter = Reporter(deployment, deployment.state().model_copy(update={"order": order.id}))
        self._route = Route(Admission(order.plan.common, len(order.plan.ranks)), lambda: self._service.status())
        self._gateway = Gateway({DEFAULT_ROUTE: self._route})
        self._service = Service(deployment, order, self._reporter, self._route)
        self._switching = False  # from one order's ranks to the next's
        self._failure: SparkgapError | None = None  # of the first start, which alone ends the supervisor
        self._ending, self._drains = asyncio.Event(), True

    async def run(self) -> None:
        """Serves until the first start fails, or a signal comes. SIGTERM lets live requests finish; SIGINT does not."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._end, number)
        self._work = asyncio.create_task(self._start_first())
        while not self._ending.is_set():
            self._reporter.repair()
            with surviving("read the order"):
                if (order := self._deployment.order()) and order.id != self._order.id:
                    await self._carry_out(order)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), ORDER_POLL_S)
        await self._finish()

    def _end(self, number: signal.Signals) -> None:
        self._drains &= number == signal.SIGTERM
        self._ending.set()

    async def _start_first(self) -> None:
        try:
            await self._listen(self._order.plan)
            await self._service.run()
        except Exception as error:
            if self._service.has_served:
                await self._service.give_up(explained(error))
            else:  # `up` is waiting to show the error, and must leave nothing running.
                self._failure = explained(error)
                self._ending.set()

    async def _listen(self, plan: Plan) -> None:
        await self._gateway.listen(plan.common, client_key(plan))

    async def _carry_out(self, order: Order) -> None:
        try:
            await self._listen(order.plan)
        except Exception as error:
            self._refuse(order, explained(error))
            return
        self._order = order
        if order.adopt and not (self._switching or self._work.done()):
            self._service.change_gateway_settings(order.plan)
            self._reporter.update(order=order.id, refusal=None, event="Changed the gateway's settings.")
            return
        await self._cancel_work()
        self._route.hold()
        self._switching, self._work = True, asyncio.create_task(self._switch(order))
        anew = {"order": order.id, "failure": None, "refusal": None, "restarts": 0}
        self._reporter.update(phase="restarting", doing=DRAINING, event="Restart requested.", **anew)

    def _refuse(self, order: Order, error: SparkgapError) -> None:
        """Goes on with the plan that runs, under the new order's id."""
        self._order = self._order.model_copy(update={"id": order.id})
        with surviving("put the running plan back"):
            self._deployment.save_order(self._order)
        self._reporter.update(order=order.id, refusal=Failure.of(error), event=f"Nothing was changed. {error.cause}")

    async def _switch(self, order: Order) -> None:
        try:
            await self._route.traffic.drain(order.plan.common.drain_s)
            await self._service.stop()
            await self._service.disconnect()
            self._route.admission = Admission(order.plan.common, len(order.plan.ranks))
            order = order.model_copy(update={"adopt": False})
            self._service, self._switching = Service(self._deployment, order, self._reporter, self._route), False
            await self._service.run()
        except Exception as error:
            await self._service.give_up(explained(error))

    async def _cancel_work(self) -> None:
        self._work.cancel()
        await asyncio.gather(self._work, return_exceptions=True)

    async def _finish(self) -> None:
        """Stops the ranks and the gateway. Each step is tried, whatever became of the one before."""
        await self._cancel_work()
        failure = self._failure
        self._reporter.update(phase="stopping", doing=DRAINING)
        self._route.refuse(f"The model server failed to start. {failure.cause}" if failure else STOPPING)
        deadline = time.monotonic() + self._order.plan.common.drain_s
        while self._drains and self._route.traffic.active and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        left = await self._service.stop(STOPPED)
        with surviving("close the gateway"):
            await self._gateway.shut_down()
        with surviving("close the connections"):
            await self._service.disconnect()
            ssh.disconnect(self._service.plan.hosts[1:])
        reason = failure or (unstopped(left) if left else None)
        phase, event = ("failed", failure.cause) if failure else ("stopped", "Stopped.")
        # With no supervisor on record, the next command starts another and hands this one no order.
        self._reporter.update(phase=phase, doing="", failure=reason and Failure.of(reason), supervisor="", event=event)

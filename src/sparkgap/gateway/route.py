"""The way to one deployment's engine. It outlives the engine, so that requests can wait through a restart."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable

from aiohttp import ClientError

from sparkgap.gateway.admission import Admission, Usage
from sparkgap.gateway.apis.base import ApiError, Json
from sparkgap.gateway.meter import Meter
from sparkgap.gateway.upstream import Upstream
from sparkgap.recipes.common import DEFAULT_NAME
from sparkgap.state.status import Abilities, LiveStatus, RequestCounts, Status

DEFAULT_ROUTE = DEFAULT_NAME
COUNTS_AT_ONCE = 2
# The supervisor learns of a rank's end within a second. An engine that only stopped listening takes it longer.
JUDGED_S = 5


class EngineLost(Exception):
    """The engine has ended, or is about to."""


class Traffic:
    """The requests that an engine has not finished, and when it last made progress."""

    def __init__(self) -> None:
        self.active: dict[Usage, asyncio.Timeout] = {}
        self.last_progress = self.last_request = time.monotonic()
        self._told: dict[Usage, str] = {}

    def note_progress(self) -> None:
        self.last_progress = time.monotonic()

    @contextlib.asynccontextmanager
    async def track(self, usage: Usage) -> AsyncIterator[None]:
        """Counts a request as active during the block, which `abort_all` ends."""
        try:
            async with asyncio.timeout(None) as deadline:
                self.active[usage] = deadline
                yield
        except (TimeoutError, ClientError, EngineLost) as error:
            if usage in self._told:
                raise ApiError(503, "engine_unavailable", self._told[usage]) from error
            raise
        finally:
            del self.active[usage]
            self._told.pop(usage, None)
            self.last_request = time.monotonic()

    def abort_all(self, message: str | None = None) -> None:
        """Ends every active request, since a hung engine would keep its connections open for ever.

        With a `message`, their clients are told that, and none is sent again.
        """
        for usage, deadline in self.active.items():
            if message:
                self._told[usage] = message
            if not deadline.expired():
                deadline.reschedule(0)

    async def drain(self, limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        while self.active and time.monotonic() < deadline:
            await asyncio.sleep(0.05)


class Route:
    def __init__(self, name: str, admission: Admission, status: Callable[[], Status]) -> None:
        self.name, self.admission, self.status = name, admission, status
        self.meter, self.traffic = Meter(), Traffic()
        self.upstream: Upstream | None = None
        self.planned_name = ""  # the served name of the launch that is ordered, if it is known before the engine tells
        self.abilities = Abilities()
        self.models: list[Json] = []  # the last engine's own list, which a new served name changes in place
        self.counting = asyncio.Semaphore(COUNTS_AT_ONCE)
        # Called with the engine's error, a 5xx body or an event, and the body of the request that got it.
        self.on_engine_error: Callable[[bytes, bytes], None] = lambda _error, _request: None
        self._released, self._held, self._refusal = asyncio.Event(), 0, ""

    @property
    def served_name(self) -> str:
        return self.upstream.served_name if self.upstream else self.status().model or ""

    @property
    def names(self) -> set[str]:
        """The values of `model` that mean this route, also while it has no engine."""
        return {self.planned_name, *(str(model.get("id")) for model in self.models)}

    @property
    def refuses(self) -> bool:
        return bool(self._refusal)

    def hold(self) -> None:
        """Makes new requests wait. Active ones go on."""
        self.upstream, self.meter, self._refusal = None, Meter(), ""
        self._released.clear()

    def release(self, upstream: Upstream | None) -> None:
        """Ends the wait. Requests go to `upstream`, or are refused if there is none."""
        self.upstream, self.models = upstream, upstream.models if upstream else self.models
        self._released.set()

    def refuse(self, message: str) -> None:
        """Answers held and new requests with this message, until the next `hold`."""
        self._refusal = message
        self.release(None)

    async def wait_for_upstream(self, hold_s: float) -> Upstream:
        self._held += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(hold_s if math.isfinite(hold_s) else None):
                    while not self._released.is_set():
                        await self._released.wait()
        finally:
            self._held -= 1
        if self.upstream is None:
            raise self._not_ready()
        return self.upstream

    async def wait_until_judged(self, lost: Upstream, deadline: float) -> None:
        """After a request has lost its engine, waits until that one is given up or proves to be alive."""
        began = time.monotonic()
        while self.upstream is lost and time.monotonic() - began < JUDGED_S:
            if time.monotonic() >= deadline:
                raise ApiError(503, "engine_unavailable", "The model server does not answer. Send the request again.")
            await asyncio.sleep(0.1)
            if self.upstream is lost and await lost.is_alive():
                return

    def _not_ready(self) -> ApiError:
        message = self._refusal or f"The model server is not ready: its state is {self.status().state}."
        return ApiError(503, "not_ready", message)

    def live_status(self) -> LiveStatus:
        waiting = len(self.admission.waiting) + int(self.meter.figures.get("waiting", 0))
        limit = self.admission.limit()
        return LiveStatus.model_construct(
            **dict(self.status()),
            rates=self.meter.rates(),
            requests=RequestCounts(running=max(0, len(self.traffic.active) - waiting), waiting=waiting + self._held),
            context=self.upstream.models[0].get("max_model_len") if self.upstream else None,
            abilities=self.abilities,
            prompt_limit=int(limit) if math.isfinite(limit) else None,
        )

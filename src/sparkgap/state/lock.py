"""Lets one command at a time change the deployments, which share nodes, ports and a supervisor."""

import contextlib
from collections.abc import AsyncIterator

import filelock

from sparkgap.core.ui import Ui
from sparkgap.state.deployment import Deployment


@contextlib.asynccontextmanager
async def lock(deployment: Deployment, ui: Ui) -> AsyncIterator[None]:
    deployment.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    file_lock = filelock.AsyncFileLock(deployment.home / "lock", run_in_executor=False)
    try:
        held = await file_lock.acquire(blocking=False)
    except filelock.Timeout:
        with ui.step("Wait for another sparkgap command, which may be preparing or asking a question"):
            held = await file_lock.acquire()
    async with held:
        yield

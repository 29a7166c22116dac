"""Lets one command at a time change the deployments, which share nodes, ports and a supervisor."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import filelock

from sparkgap.core.ui import Ui
from sparkgap.state.deployment import Deployment


@contextlib.asynccontextmanager
async def lock(deployment: Deployment, ui: Ui) -> AsyncIterator[None]:
    deployment.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    file_lock = filelock.FileLock(deployment.home / "lock")  # Importing its async kind would cost each command 30 ms.
    if not _take(file_lock):
        with ui.step("Wait for another sparkgap command, which may be preparing or asking a question"):
            while not _take(file_lock):
                await asyncio.sleep(0.05)
    try:
        yield
    finally:
        file_lock.release()


def _take(file_lock: filelock.BaseFileLock) -> bool:
    with contextlib.suppress(filelock.Timeout):
        file_lock.acquire(blocking=False)
    return file_lock.is_locked

"""The deployment's state as one JSON object, for `status`, the status page and `/metrics`."""

import json
import time
from collections.abc import Sequence
from typing import Any

from sparkgap.core.errors import SparkgapError
from sparkgap.plan.launch import Plan
from sparkgap.state import deployment as state
from sparkgap.state.deployment import Failure, State
from sparkgap.supervisor.ranks import RankMonitor

ORPHANED = Failure(
    cause="The supervisor is gone, and the gateway with it. Ranks that still run keep their memory guards.",
    fix="`sparkgap up` takes them over or starts them again; `sparkgap down` stops them.",
)


def describe(current: State, plan: Plan | None, monitors: Sequence[RankMonitor] = ()) -> dict[str, Any]:
    supervisor, phase, failure = current.supervisor_pid, current.phase, current.failure
    if not supervisor and phase not in ("stopped", "failed"):
        phase, failure = "failed", ORPHANED
    ranks = [_rank(plan, current, rank, monitors) for rank in range(len(plan.ranks))] if plan and current.pids else []
    silent_s = max((time.monotonic() - monitor.lost_since for monitor in monitors if monitor.lost_since), default=0)
    return {
        "state": phase,
        "healthy": bool(plan and phase == "ready" and silent_s < plan.common.stall_s),
        "doing": current.doing if supervisor else "",
        "reason": failure and failure.cause,
        "failure": failure and failure.model_dump(),
        "endpoint": f"{plan.url}/v1" if plan and supervisor else None,
        "recipe": plan and plan.name,
        "model": current.model or None,
        "launch": current.launch or None,
        "restarts": current.restarts,
        "supervisor_pid": supervisor,
        "ranks": ranks,
        "events": [event.model_dump() for event in current.events],
    }


def _rank(plan: Plan, current: State, rank: int, monitors: Sequence[RankMonitor]) -> dict[str, Any]:
    monitor = monitors[rank] if monitors else None
    reading = monitor and monitor.reading
    memory = reading and reading.model_dump(include={"total_bytes", "available_bytes", "low_water_bytes", "dips"})
    return {
        "rank": rank,
        "host": plan.ranks[rank].host,
        "pid": current.pids[rank] if rank < len(current.pids) else None,
        "guard_pid": reading and reading.guard_pid,
        "reachable": monitor and not monitor.lost_since,
        "memory": memory and memory | {"floor_bytes": int(plan.common.memguard_gib * 2**30)},
    }


def read() -> dict[str, Any]:
    """From the gateway, which has the live figures, or else from what is stored."""
    import http.client  # slow to import, and the supervisor has no use for it

    current = state.read()
    plan = state.launch_plan(current.launch) or state.current_plan()
    stored = describe(current, plan)
    if not (plan and stored["supervisor_pid"]):
        return stored
    headers = {"x-api-key": state.client_key(plan)}
    connection = http.client.HTTPConnection(plan.url.removeprefix("http://"), timeout=3)
    try:
        connection.request("GET", "/status.json", headers=headers)
        reply = connection.getresponse()
        return dict(json.load(reply)) if reply.status == 200 else stored
    except (OSError, http.client.HTTPException, ValueError):
        return stored | {"healthy": False}
    finally:
        connection.close()


def serving() -> tuple[Plan, dict[str, Any]]:
    """The running deployment's plan and status, for a command that needs a server."""
    status = read()
    plan = state.launch_plan(status["launch"] or "")
    if not (plan and status["endpoint"]) or status["state"] == "failed":
        raise SparkgapError("No model is being served.", detail=status["reason"] or "", fix="run `sparkgap up`.")
    return plan, status


def usable_context(plan: Plan, status: dict[str, Any]) -> int | None:
    """The longest prompt that the engine, or else the recipe, allows and that fits in memory, if either is known."""
    limits = [status.get("context") or plan.settings.get("context"), status.get("prompt_limit")]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)

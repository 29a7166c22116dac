"""Runs checks in order, and turns how each ended into pass, fail or skip."""

import asyncio
from collections.abc import Callable, Sequence

from sparkgap.measure.client import now
from sparkgap.measure.reply import Refused, ServerError
from sparkgap.measure.results import Cause, CheckResult, VerifyRun
from sparkgap.measure.server import Server, connect
from sparkgap.measure.target import ServerInfo, Target
from sparkgap.measure.verify import agents, anthropic, cache, images, load, needles, tasks, template, text, tools
from sparkgap.measure.verify.catalog import Check
from sparkgap.measure.verify.probe import Absent, Outcome, Probe

PROCEDURES = {
    "answers": text.answers,
    "answers-streamed": text.answers_streamed,
    "usage": text.usage,
    "stop": text.stop_strings,
    "thinking-off": text.thinking_off,
    "thinking-on": text.thinking_on,
    "thinking-efforts": template.efforts,
    "thinking-history": template.past_thinking,
    "control-tokens": template.control_tokens,
    "context-error": agents.context_error,
    "top-k": agents.top_k,
    "json-schema": text.json_schema,
    "tools-auto": tools.auto,
    "tools-streamed": tools.streamed,
    "tools-required": tools.required,
    "tools-named": tools.by_name,
    "tools-none": tools.none,
    "tools-parallel": tools.parallel,
    "tools-second-turn": tools.second_turn,
    "tools-prose": tools.prose,
    "tools-forced-thinking": tools.forced_while_thinking,
    "tools-cut-off": tools.cut_off,
    "tools-long-context": tools.long_context,
    "images": images.images,
    "anthropic": anthropic.messages,
    "anthropic-tools": anthropic.tool_use,
    "claude-code": agents.claude_code,
    "codex": agents.codex,
    "concurrency": load.concurrency,
    "prefix-reuse": cache.prefix_reuse,
    "prefix-reuse-image": cache.prefix_reuse_image,
    "agent-openai": cache.agent_openai,
    "agent-anthropic": cache.agent_anthropic,
    "tasks": tasks.tasks,
    "needles": needles.needles,
    "stall": load.stall,
    "cancel": load.cancel,
}
# Tried once, before the first check that needs the feature.
PREREQUISITES = {
    "tools": tools.require_tools,
    "images": images.require_images,
    "anthropic": anthropic.require_route,
    "responses": agents.require_responses,
}


async def verify(
    target: Target, checks: Sequence[Check], progress: Callable[[str], None], *, quick: bool = False
) -> VerifyRun:
    async with connect(target) as server:
        probe = Probe(server, quick, progress)
        results = await _run_all(probe, checks)
        clocks = await asyncio.to_thread(target.deployment.read_clocks)
        return VerifyRun(
            **server.stamp("verify", gpu_clocks_mhz=clocks),
            checks=tuple(results),
            tasks=tuple(probe.tasks),
            needles=tuple(probe.needles),
        )


async def _run_all(probe: Probe, checks: Sequence[Check]) -> list[CheckResult]:
    results: list[CheckResult] = []
    absences: dict[str, str] = {}
    outage = await _outage(probe.server)
    for position, check in enumerate(checks):
        if outage:
            return results + _not_run(checks[position:], outage)
        probe.progress(check.name)
        started = now()
        try:
            cause, detail = await _run(probe, check, absences)
        except ServerError as error:
            cause, detail = "server", error.cause
            # Each later check would otherwise wait out its own time limit on a server that has hung.
            outage = "" if isinstance(error, Refused) else await _outage(probe.server)
        result = judge(check, cause, detail, probe.server.target.deployment)
        results.append(result.model_copy(update={"seconds": round(now() - started, 1)}))
    return results


def _not_run(checks: Sequence[Check], outage: str) -> list[CheckResult]:
    """The first fails whatever the recipe declares, or a dead server could pass."""
    rest = (CheckResult(name=c.name, result="skip", detail="the server is down", cause="untested") for c in checks[1:])
    return [CheckResult(name=checks[0].name, result="fail", detail=outage, cause="server"), *rest]


async def _outage(server: Server) -> str:
    try:
        await server.greet()
    except ServerError as error:
        return f"the server does not answer a plain request: {error.cause}. {error.fix}".strip()
    return ""


async def _run(probe: Probe, check: Check, absences: dict[str, str]) -> tuple[Cause | None, str]:
    try:
        for feature in check.features:
            if feature not in absences:
                absences[feature] = await _absence(probe, feature)
            if absences[feature]:
                return "absent", absences[feature]
        return None, await PROCEDURES[check.name](probe)
    except Outcome as outcome:
        return outcome.cause, str(outcome)


async def _absence(probe: Probe, feature: str) -> str:
    try:
        if feature in PREREQUISITES:
            await PREREQUISITES[feature](probe)
    except Absent as absent:
        return str(absent)
    return ""


def judge(check: Check, cause: Cause | None, detail: str, deployment: ServerInfo) -> CheckResult:
    limit = deployment.known_limits.get(check.name)
    if cause is None:
        stale = "; the recipe's known limit no longer shows" if limit else ""
        return CheckResult(name=check.name, result="pass", detail=detail + stale)
    if limit:
        return CheckResult(name=check.name, result="skip", detail=f"known limit: {limit} ({detail})", cause="known")
    if cause == "server":
        return CheckResult(name=check.name, result="fail", detail=detail, cause=cause)
    if cause != "untested" and check.features and deployment.features.issuperset(check.features):
        promise = f"the recipe promises {' and '.join(check.features)}, but {detail}"
        return CheckResult(name=check.name, result="fail", detail=promise, cause=cause)
    return CheckResult(name=check.name, result="skip", detail=detail, cause=cause)

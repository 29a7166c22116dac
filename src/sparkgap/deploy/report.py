"""The text of a bug report. A part that cannot be read says why, since a report is wanted when things are broken."""

import contextlib
import itertools
import json
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from sparkgap.config.editing import saved_tables
from sparkgap.config.request import Request
from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import decode
from sparkgap.deploy.anonymous import Anonymizer
from sparkgap.deploy.assess import Assessment
from sparkgap.deploy.secrets import Scrubber, named_secrets
from sparkgap.state import logs
from sparkgap.state.deployment import Deployment, Launch
from sparkgap.state.keys import key_path
from sparkgap.state.status import read_status
from sparkgap.supervisor import failures

FIRST_LINES, LAST_LINES, LONGEST_LINE = 200, 500, 2000
LAST_BYTES = 2**21


def bug_report(
    request: Request,
    deployment: Deployment,
    found: Assessment | None,
    checked: str,
    launch: Launch | None,
    measured: Mapping[str, object] | None = None,
) -> str:
    """Returns the report as Markdown, with secrets removed. `checked` is what `check` prints.

    A report with `measured` parts is meant to be published, so it also loses the names of machines and users.
    """
    nodes = found.survey.nodes if found and found.nodes else []
    current = to_jsonable_python(found.plan if found else None)
    plan = _tried(launch.plan) if launch else current
    parts = {
        "Versions": f"sparkgap {version('sparkgap')}, Python {platform.python_version()}, {platform.platform()}",
        **(measured or {}),
        "Check": checked,
        "Status": _tried(read_status, deployment),
        "Facts": {node.host: to_jsonable_python(node.facts) for node in nodes},
        "Plan": plan,
    }
    if launch:
        parts["First error"] = _tried(failures.explain_launch, launch)
        for rank in range(len(plan["ranks"]) if isinstance(plan, dict) else 0):
            parts[f"Log of rank {rank}"] = _tried(_rank_log, launch, rank)
    parts["Log of the supervisor"] = _tried(_supervisor_log, deployment.supervisor_log)
    scrubber = Scrubber([*named_secrets([plan, current, dict(os.environ)]), *_stored_secrets()])
    parts = {title: scrubber.data(part) for title, part in parts.items() if part}
    if measured:
        hosts = [[node.host, node.facts.hostname] for node in nodes]
        hosts += [[host] for host in _workers(request, deployment, current)]
        parts = dict(zip(parts, Anonymizer(hosts).data(list(parts.values())), strict=True))
    sections = [_section(title, part) for title, part in parts.items()]
    return "\n".join(["# sparkgap report\n", *sections])


def _workers(request: Request, deployment: Deployment, current: Any) -> list[str]:
    """Every worker that a plan or a setting names, answering or not. The supervisor's log tells of earlier ones too."""
    plans = [current, *(_tried(launch.plan) for each in deployment.all() for launch in each.launches())]
    named = [plan["settings"]["workers"] for plan in plans if isinstance(plan, dict)]
    named.append(request.overrides.get("workers", ""))
    with contextlib.suppress(SparkgapError):
        named += [table.get("workers", "") for table in saved_tables().values()]
    return " ".join(map(str, [*named, os.environ.get("SPARKGAP_WORKERS", "")])).replace(",", " ").split()


def _tried(read: Callable[..., Any], *args: object) -> Any:
    try:
        return to_jsonable_python(read(*args))
    except (SparkgapError, OSError) as error:
        return f"It could not be read: {error}"


def _rank_log(launch: Launch, rank: int) -> str:
    """Returns the log's start, which has the engine's version and configuration, and its end, with the failure."""
    first = list(itertools.islice(logs.Reader(launch, rank).lines(), FIRST_LINES))
    last = list(logs.Reader(launch, rank, last_bytes=LAST_BYTES).lines())[-LAST_LINES:]
    if last and last[0] in first:
        return _joined(line.text for line in [*first[: first.index(last[0])], *last])
    return _joined([*(line.text for line in first), *["[...]"] * bool(last), *(line.text for line in last)])


def _supervisor_log(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - LAST_BYTES))
        return _joined(file.read().decode(errors="replace").splitlines()[-LAST_LINES:])


def _joined(lines: Iterable[str]) -> str:
    # Cut between words, so that no secret loses the end by which it would be known.
    return "\n".join(
        line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE].rpartition(' ')[0]} [...]" for line in lines
    )


def _stored_secrets() -> Iterator[str]:
    hub_home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    for path in (key_path(), Path(os.environ.get("HF_TOKEN_PATH") or f"{hub_home}/token")):
        with contextlib.suppress(OSError):
            yield decode(path.expanduser().read_bytes())


def _section(title: str, part: object) -> str:
    text = part if isinstance(part, str) else json.dumps(part, indent=1, ensure_ascii=False)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"## {title}\n\n{fence}\n{text}\n{fence}\n"

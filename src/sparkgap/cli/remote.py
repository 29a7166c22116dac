"""A server that is known only by its URL, as from a laptop. No local state or stored key is read."""

from urllib.parse import quote

from pydantic import ValidationError

from sparkgap.cli import options
from sparkgap.core.errors import SparkgapError
from sparkgap.measure.client import open_client
from sparkgap.measure.reply import Refused, ServerError
from sparkgap.measure.server import CHECK_SERVER, connect
from sparkgap.measure.target import Target, base_url, key_from_environment
from sparkgap.state.status import LiveStatus

UNREACHED = "On the head, `sparkgap status` shows where it listens: other machines need the setting host=0.0.0.0."


def target(url: str, key_env: str | None, model: str | None = None) -> Target:
    return Target(base_url(url), "" if key_env is None else key_from_environment(key_env), model or "")


def status(server: Target, name: str | None) -> LiveStatus:
    """What the gateway tells its page, for the same key."""
    if not (found := status_if_sparkgap(server, name)):
        raise SparkgapError(f"{server.url} is not a sparkgap gateway.", fix="check the URL and its port.")
    return found


def status_if_sparkgap(server: Target, name: str | None) -> LiveStatus | None:
    """Of the deployment of that name, or else of the one that serves the target's model, or else of the main one."""
    main = options.run(_status(server, None))
    if not main:
        return None
    by_model = {each.model: each.name for each in main.deployments}
    if name and name.lower() not in (names := {each.name.lower(): each.name for each in main.deployments}):
        raise SparkgapError(f"{server.url} has no deployment {name}.", fix=f"choose from {', '.join(names.values())}.")
    if server.model and server.model not in by_model:
        fix = f"choose from {', '.join(filter(None, by_model))}."
        raise SparkgapError(f"{server.url} has no model {server.model}.", fix=fix)
    wanted = names[name.lower()] if name else by_model.get(server.model or None, main.name)
    found = main if wanted == main.name or not (name or server.model) else options.run(_status(server, wanted))
    return found and found.model_copy(update={"endpoint": server.url})


async def _status(server: Target, name: str | None) -> LiveStatus | None:
    try:
        async with open_client(server) as client:
            return LiveStatus.model_validate_json(
                await client.fetch("/status.json" + (f"?name={quote(name)}" if name else ""))
            )
    except (Refused, ValidationError):
        return None
    except ServerError as error:
        fix = error.fix or f"{CHECK_SERVER} {UNREACHED}"
        raise SparkgapError(f"Cannot use {server.url}: {error.cause}", fix=fix) from None


def listed_model(server: Target) -> tuple[str, int | None]:
    """The model and its context, as any server of OpenAI's API gives them."""

    async def ask() -> tuple[str, int | None]:
        async with connect(server) as found:
            return found.model, found.stated_context

    return options.run(ask())

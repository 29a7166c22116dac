"""The stage that applies an engine's repairs to a request, and puts the filters on its reply."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sparkgap.gateway.apis.base import ApiError, Json
from sparkgap.gateway.apis.chat import Chat, Completions
from sparkgap.gateway.apis.messages import Messages
from sparkgap.gateway.apis.responses import Responses
from sparkgap.gateway.bodies import MOST_WIDE
from sparkgap.gateway.context import ReplyFilter, RequestContext
from sparkgap.gateway.repairs import messages_fields, options, prose, responses_fields, whole
from sparkgap.gateway.repairs.context_error import ContextError
from sparkgap.gateway.repairs.echo import Echo
from sparkgap.recipes.recipe import Repair


@dataclass(frozen=True)
class ApiRepairs:
    """How the repairs are done on one API."""

    edits: dict[Repair, Callable[[Json], bool]]  # Each changes a request in place, and returns whether it did.
    prose: Callable[[], ReplyFilter]
    build_whole: Callable[[list[Json]], Json | None]


BY_PATH = {
    Chat.path: ApiRepairs(
        {"past_thinking": options.past_thinking, "top_k": options.top_k, "forced_call": options.forced_call},
        prose.ChatProse,
        whole.chat_completion,
    ),
    Responses.path: ApiRepairs(
        {"top_k": options.top_k, "forced_call": options.forced_call}, prose.ResponsesProse, whole.response
    ),
    Messages.path: ApiRepairs(
        {
            "messages_fields": messages_fields.repair_request,
            "top_k": options.top_k,
            "forced_call": options.forced_tool_use,
        },
        prose.MessagesProse,
        whole.message,
    ),
}


async def repair(context: RequestContext) -> None:
    """Repairs what the engine would refuse or get wrong. A request that needs no repair keeps its bytes."""
    names, body, path = context.upstream.repairs.names, context.body, context.api.path
    if not names or context.request.method != "POST":
        return
    if path == Completions.path and "top_k" in names:
        context.edited |= options.top_k(body)  # Its prompt is left alone: there, a client means its control tokens.
    if context.request.path == Chat.count_path and "messages" in body:
        path = Chat.path
    if not (api := BY_PATH.get(path)):
        return
    if path == Responses.path and "responses_fields" in names:
        changed, namespaces = responses_fields.repair_request(body)
        context.edited |= changed
        context.filters += [namespaces] if namespaces.split else []
    for name, edit in api.edits.items():
        context.edited |= name in names and edit(body)
    if context.generates and body.get("tools") and "tool_prose" in names:
        _keep_prose(context, api)
    _mark_control_tokens(context)
    if context.generates and "context_error" in names:
        context.filters.append(ContextError())


def _keep_prose(context: RequestContext, api: ApiRepairs) -> None:
    context.filters.append(api.prose())
    if context.body.get("stream") in (None, False):
        context.body["stream"], context.edited = True, True
        context.assemble = partial(whole.assemble, api.build_whole)
        if context.api.path == Chat.path:
            context.body["stream_options"] = {"include_usage": True}


def _mark_control_tokens(context: RequestContext) -> None:
    """Comes after the other edits, which can move and join texts."""
    if not (tokens := context.upstream.repairs.control_tokens):
        return
    if context.generates and not context.body:
        # The engine may read JSON that Python refuses, such as very deep JSON, and would get it unmarked.
        raise ApiError(400, "invalid_json", "The request is empty, is not a JSON object, or is nested too deeply.")
    context.content.require_wide_bytes(MOST_WIDE // 2)  # Marking copies a text twice.
    if tokens.mark_request(context.body):
        context.edited = True
        context.filters.append(Echo(tokens.first_characters))

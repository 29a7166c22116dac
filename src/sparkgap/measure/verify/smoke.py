"""The cheapest check, for the end of a launch: the known answers, asked together."""

import asyncio

from sparkgap.core.tasks import gather_or_cancel
from sparkgap.measure.client import open_client
from sparkgap.measure.reply import ServerError
from sparkgap.measure.server import Server
from sparkgap.measure.target import Target
from sparkgap.measure.verify.soundness import KNOWN, flaw, mentions, quoted

LIMIT_S = 30
REPLY_TOKENS = 10


async def smoke_problem(target: Target) -> str:
    """What is plainly wrong; empty if nothing. Three at once, since NaN has been seen only from that batch size up."""
    try:
        async with asyncio.timeout(LIMIT_S), open_client(target) as client:
            server = Server(client, target.model, target.context, engine="")
            await server.greet()
            replies = await gather_or_cancel(server.chat(question, REPLY_TOKENS, stream=True) for question in KNOWN)
    except TimeoutError:
        return f"it did not answer three short questions in {LIMIT_S} s"
    except ServerError as error:
        return f"a chat request failed: {error.cause}"
    for reply in replies:
        if problem := flaw(reply.text):
            return f"its replies are garbled ({problem}): {quoted(reply.text)}"
    if server.always_thinks or any(map(mentions, (reply.text for reply in replies), KNOWN.values())):
        return ""
    if all(reply.reasoning and not reply.text.strip() for reply in replies):
        return "its streamed replies come wholly as thinking, which points to the wrong reasoning parser"
    return f"it gets trivial questions wrong: {quoted(next(iter(KNOWN)))} got {quoted(replies[0].text)}"

"""Plain chat: known answers, the stream's shape, stop strings, thinking and JSON schemas."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from sparkgap.measure.results import TaskResult
from sparkgap.measure.server import thinking
from sparkgap.measure.verify.probe import BOTH_WAYS, Absent, Fault, Probe, Untested, Weak, optional, sound, way
from sparkgap.measure.verify.soundness import KNOWN, KNOWN_GROUP, mentions, quoted

STORY = "Write a short story about a lighthouse keeper."
RIDDLE = "A pen and a pad cost 11 coins together. The pad costs 3 more than the pen. What does the pen cost?"


async def answers(probe: Probe) -> str:
    return await _known_answers(probe, stream=False)


async def answers_streamed(probe: Probe) -> str:
    return await _known_answers(probe, stream=True)


async def _known_answers(probe: Probe, stream: bool) -> str:
    wrong = []
    for question, answer in KNOWN.items():
        reply = sound(await probe.ask(question, stream=stream), quoted(question))
        right = mentions(reply.text, answer)
        name = f"{question} ({way(stream)})"
        probe.tasks.append(TaskResult(name=name, group=KNOWN_GROUP, right=right, reply=reply.text))
        if not right:
            wrong.append(f"{quoted(question)} got {quoted(reply.text)}")
    score = f"{len(KNOWN) - len(wrong)} of {len(KNOWN)} right"
    if len(wrong) == len(KNOWN):
        raise Fault(f"{score}: {wrong[0]}")
    if wrong and probe.promises("accuracy"):
        raise Weak(f"{score}: {wrong[0]}")
    return f"{score}; the model's miss: {wrong[0]}" if wrong else score


async def usage(probe: Probe) -> str:
    """Clients budget their context from these counts, and retry or go on by the finish reason."""
    limit = 8
    for stream in BOTH_WAYS:
        reply = await probe.server.chat(STORY, limit, stream=stream)
        if not reply.prompt_tokens or not reply.completion_tokens:
            raise Fault(f"{way(stream)}: no token counts")
        if reply.completion_tokens > limit:
            raise Fault(f"{way(stream)}: {reply.completion_tokens} tokens for a limit of {limit}")
        if reply.completion_tokens == limit and reply.finish != "length":
            raise Fault(f"{way(stream)}: a reply cut at its limit has the finish reason '{reply.finish}'")
    return "tokens are counted, and a cut reply says 'length'"


async def stop_strings(probe: Probe) -> str:
    # Taken from the model's own reply, so that any model will write it; two words, so that it spans tokens.
    free = sound(await probe.ask(STORY, 16), "with no stop string").text
    stop = next((pair for pair in _word_pairs(free)[2:] if free.find(pair) > 0), None)
    if not stop:
        raise Untested(f"the reply {quoted(free)} is too short to stop")
    expected = free[: free.find(stop)].strip()
    for stream in BOTH_WAYS:
        with optional("stop strings"):
            reply = await probe.ask(STORY, 16, stop=[stop], stream=stream)
        if reply.text.strip() == expected and reply.finish == "stop":
            continue
        if stop in reply.text or (reply.text.startswith(expected) and free.startswith(reply.text)):
            raise Fault(f"{way(stream)}: to stop at {quoted(stop)} gave {quoted(reply.text)}, finish '{reply.finish}'")
        raise Untested(f"the reply changed between requests and never reached {quoted(stop)}")
    return f"stops before {quoted(stop)}"


def _word_pairs(text: str) -> list[str]:
    words = text.split()
    return [" ".join(words[start : start + 2]) for start in range(len(words) - 1)]


async def thinking_off(probe: Probe) -> str:
    for stream in BOTH_WAYS:
        reply = await probe.server.chat(RIDDLE, 16, stream=stream)
        if reply.reasoning.strip() and not probe.server.thinking_off:
            raise Absent("the server refuses chat_template_kwargs, so thinking cannot be turned off")
        if reply.reasoning.strip():
            raise Fault(f"{way(stream)}: thinking came although it was turned off: {quoted(reply.reasoning)}")
        sound(reply, way(stream))
    return "no thinking when it is off"


async def thinking_on(probe: Probe) -> str:
    # A glance first, so that a model that does not think is not left to ramble for the whole allowance.
    with optional("the thinking switch"):
        glance = await probe.server.chat(RIDDLE, 16, **thinking(True))
    plain = await probe.server.chat(RIDDLE, 16)
    if not glance.reasoning.strip() and glance.prompt_tokens == plain.prompt_tokens and glance.text == plain.text:
        raise Absent("the model does not think when asked to")
    thoughts = {}
    for stream in BOTH_WAYS:
        reply = await probe.server.chat(RIDDLE, probe.thinking_room, stream=stream, **thinking(True))
        thoughts[stream] = sound(reply, way(stream)).reasoning.strip()
    if not any(thoughts.values()):
        raise Absent("the model does not think when asked to")
    if not all(thoughts.values()):
        raise Fault(f"{way(not thoughts[True])}: the thinking is missing")
    return "thinking and answer arrive apart"


class _Postcard(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    mood: Literal["calm", "stormy"]
    lamp_lit: bool


async def json_schema(probe: Probe) -> str:
    # The prompt asks for a story, so only an enforced schema can give these fields.
    schema = {"name": "postcard", "strict": True, "schema": _Postcard.model_json_schema()}
    for stream in BOTH_WAYS:
        with optional("a JSON schema"):
            wanted = {"type": "json_schema", "json_schema": schema}
            reply = await probe.ask(STORY, 40, response_format=wanted, stream=stream)
        try:
            _Postcard.model_validate_json(reply.text)
        except ValidationError:
            if reply.finish == "length" and reply.text.lstrip().startswith("{") and reply.text[-8:].isspace():
                raise Weak(f"{way(stream)}: the model filled its JSON with white space") from None
            raise Fault(
                f"{way(stream)}: the schema was accepted and ignored: {quoted(reply.text)}. "
                "In vLLM, a reasoning parser holds the schema back until thinking ends: see enable_in_reasoning."
            ) from None
    return "the schema is enforced"

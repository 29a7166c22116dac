"""The few changes that the gateway makes to requests and replies."""

import re
from collections.abc import Collection

from sparkgap.gateway.apis.base import Json, encode, parse

EFFORTS = ["minimal", "low", "medium", "high", "xhigh", "max"]
EFFORT_FIELDS = [("chat_template_kwargs", "reasoning_effort"), ("reasoning", "effort"), ("output_config", "effort")]
DATA_LINE = re.compile(rb"^(data: ?)(\{[^\r\n]*)", re.MULTILINE)


class Efforts:
    """The reasoning efforts that an engine accepts: those `listed`, or else all that it has not refused."""

    def __init__(self, listed: Collection[str]) -> None:
        self._learns = not listed
        self._accepted = [effort for effort in EFFORTS if effort in listed or not listed]

    def adapt(self, body: Json) -> bool:
        """Raises each other effort to the next accepted one, or else to the highest. Returns whether any changed."""
        changed = False
        for holder, key in _effort_fields(body):
            if self._accepted and holder[key] not in self._accepted:
                higher = (effort for effort in EFFORTS[EFFORTS.index(holder[key]) :] if effort in self._accepted)
                holder[key], changed = next(higher, self._accepted[-1]), True
        return changed

    def learn(self, body: Json, refusal: bytes) -> bool:
        """Drops the request's efforts that a refusal names, but never `low` or `high`. Returns whether to retry."""
        named = {holder[key] for holder, key in _effort_fields(body) if holder[key].encode() in refusal}
        if not (self._learns and (refused := named - {"low", "high"}) and re.search(rb"(?i)reasoning.effort", refusal)):
            return False
        self._accepted = [effort for effort in self._accepted if effort not in refused]
        return True


def _effort_fields(body: Json) -> list[tuple[Json, str]]:
    fields = [(body, "reasoning_effort"), *((body.get(name), key) for name, key in EFFORT_FIELDS)]
    return [(holder, key) for holder, key in fields if isinstance(holder, dict) and holder.get(key) in EFFORTS]


def rewrite_reply(content: bytes, new_name: str) -> bytes:
    """Gives a JSON reply the model's `new_name`, if any, and its thinking under both names that clients look for."""
    if not (new_name or b'"reasoning' in content) or not (reply := parse(content)):
        return content
    for holder in (reply, reply.get("message"), reply.get("response")):
        if new_name and isinstance(holder, dict) and "model" in holder:
            holder["model"] = new_name
    for choice in reply.get("choices") or []:
        message = choice.get("delta") or choice.get("message") or {}
        if isinstance(thinking := message.get("reasoning") or message.get("reasoning_content"), str):
            message["reasoning"] = message["reasoning_content"] = thinking
    return encode(reply)


def rewrite_events(events: bytes, new_name: str) -> bytes:
    if not (new_name or b'"reasoning' in events):
        return events
    return DATA_LINE.sub(lambda line: line[1] + rewrite_reply(line[2], new_name), events)

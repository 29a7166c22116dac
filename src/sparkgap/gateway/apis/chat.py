"""OpenAI's Chat Completions and Completions."""

import time

from sparkgap.gateway.apis.base import Api, encode


class Completions(Api):
    path = "/v1/completions"


class Chat(Api):
    path = "/v1/chat/completions"

    def keepalive_event(self, model: str) -> bytes:
        """A chunk with an empty delta, because some agents time out on comments."""
        head = {"id": "chatcmpl-keepalive", "object": "chat.completion.chunk", "created": int(time.time())}
        choices = [{"index": 0, "delta": {}, "finish_reason": None}]
        return b"data: %s\n\n" % encode({**head, "model": model, "choices": choices})

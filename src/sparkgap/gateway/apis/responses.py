"""OpenAI's Responses."""

import re

from sparkgap.gateway.apis.base import Api, ApiError, encode


class Responses(Api):
    path = "/v1/responses"
    prompt_fields = ["input", "instructions", "tools", "prompt"]
    end_sign = re.compile(rb'response\.(completed|incomplete|failed)|\[DONE\]|"error": ?[{"]')

    def error_event(self, error: ApiError) -> bytes:
        body = self.error_body(error)
        return b"event: error\ndata: %s\n\n" % encode(body | body["error"] | {"type": "error"})

"""Anthropic's Messages."""

import re

from sparkgap.gateway.apis.base import Api, ApiError, Json

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
ERROR_TYPES |= {413: "request_too_large", 503: "overloaded_error"}


class Messages(Api):
    path = "/v1/messages"
    count_path = "/v1/messages/count_tokens"
    prompt_fields = ["messages", "system", "tools"]
    token_sign = re.compile(rb'"(?:text|thinking|partial_json)": ?"[^"]')
    end_sign = re.compile(rb'message_stop|\[DONE\]|"error": ?[{"]')

    def error_body(self, error: ApiError) -> Json:
        kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": super().error_body(error)["error"] | {"type": kind}}

    def error_event(self, error: ApiError) -> bytes:
        return b"event: error\n" + super().error_event(error)

    def keepalive_event(self, model: str) -> bytes:
        return b'event: ping\ndata: {"type":"ping"}\n\n'

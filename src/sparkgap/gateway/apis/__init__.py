"""The APIs that clients speak. Whatever differs between them is said here, and nowhere else in the gateway."""

from sparkgap.gateway.apis import base, chat, messages, responses

APIS = [chat.Chat(), chat.Completions(), responses.Responses(), messages.Messages()]


def api_for(path: str) -> base.Api:
    """The API that a path belongs to. Any other path follows OpenAI's conventions."""
    return next((api for api in APIS if path.startswith(api.path)), base.Api())

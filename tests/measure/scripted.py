"""A stand-in for an inference server, with known timing, a prefix cache, and faults that a test can plant."""

import asyncio
import json
import random
import re
import sys
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import islice

from aiohttp import web

from tests.measure import scripted_model as model
from tests.measure.scripted_apis import AnthropicApi, OpenAiApi, Piece, ResponsesApi, Totals

TOKEN = re.compile(r"\s*(?:\w+|[^\w\s])|\s+")
CHARS_PER_TOKEN = 4
BLOCK_CHARS = 256
LONG_PROMPT_TOKENS = 3000
NAN = "!" * 40


@dataclass
class Script:
    step_s: float = 0.04
    step_s_per_stream: float = 0.0  # what each further stream adds
    tokens_per_step: int = 4
    first_chunk_tokens: int = 1
    prefill_tok_s: float = 1000
    jitter: float = 0.0  # of each request's pace
    instant_checks: bool = False  # only a benchmark's requests take time
    context: int = 16384
    slots: int = 16
    key: str = ""
    weak: bool = False
    lacks: set[str] = field(default_factory=set)
    faults: set[str] = field(default_factory=set)


class ScriptedServer:
    def __init__(self, script: Script, seed: int = 0) -> None:
        self.script, self.random = script, random.Random(seed)
        self.slots = asyncio.Semaphore(script.slots)
        self.running: list[model.Prompt] = []
        self.cache: dict[int, str] = {}  # each cached prefix's hash, and the image that it was computed with
        self.counts: Counter[str] = Counter()
        self.requests: list[dict] = []
        self.longest_prompt_tokens = 0
        self.busy_until = 0.0

    @asynccontextmanager
    async def serving(self, port: int = 0):
        app = web.Application(client_max_size=2**26, middlewares=[self.check_key])
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/chat/completions", self.generate)
        if "metrics" not in self.script.lacks:
            app.router.add_get("/metrics", self.metrics)
        if "anthropic" not in self.script.lacks:
            app.router.add_post("/v1/messages", self.generate)
        if "responses" not in self.script.lacks:
            app.router.add_post("/v1/responses", self.generate)
        runner = web.AppRunner(app, handler_cancellation=not self.has("ignores-cancel"), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        try:
            yield self
        finally:
            await runner.cleanup()

    def has(self, fault: str) -> bool:
        return fault in self.script.faults

    @web.middleware
    async def check_key(self, request, handler):
        self.counts["requests with a key"] += "Authorization" in request.headers
        if self.script.key and request.headers.get("Authorization") != f"Bearer {self.script.key}":
            raise web.HTTPUnauthorized
        return await handler(request)

    async def models(self, _):
        stated = {} if "stated-context" in self.script.lacks else {"max_model_len": self.script.context}
        return web.json_response({"data": [{"id": "stand-in", "owned_by": "scripted", **stated}]})

    async def metrics(self, _):
        lines = [f"vllm:{name} {count}" for name, count in self.counts.items() if "_total" in name]
        return web.Response(text="\n".join([f"vllm:num_requests_running {len(self.running)}", *lines]))

    async def generate(self, request):
        body = await request.json()
        self.requests.append(body)
        api = {"/v1/messages": AnthropicApi, "/v1/responses": ResponsesApi}.get(request.path, OpenAiApi)(body)
        prompt = self.laid_out(api)
        if refusal := self.refusal(body, prompt):
            return web.json_response({"error": {"message": refusal}}, status=400)
        if self.has("dies-when-long") and len(prompt.text) > LONG_PROMPT_TOKENS * CHARS_PER_TOKEN:
            return web.json_response({"error": {"message": "the engine died"}}, status=500)
        if self.has("hangs") and body.get("stream"):
            self.busy_until = float("inf")
        async with self.slots:
            self.running.append(prompt)
            try:
                return await self.respond(request, api, prompt)
            finally:
                self.running.remove(prompt)

    def laid_out(self, api) -> model.Prompt:
        prompt = api.prompt()
        if self.has(f"{api.name}-hoists-system-notes"):
            prompt.turns.sort(key=lambda turn: turn[0] != "system")
        if self.has(f"{api.name}-loses-the-question"):
            prompt.turns = [("user", "")]
        if self.has("drops-tool-results"):
            prompt.turns = [(role, "?" if role == "tool" else words) for role, words in prompt.turns]
        if self.has("truncates-prompts"):
            prompt.turns = [(role, words[-LONG_PROMPT_TOKENS * CHARS_PER_TOKEN :]) for role, words in prompt.turns]
        if self.has("ignores-tool-choice"):
            prompt.tool_choice = "auto"
        if self.has("blind") and prompt.image:
            prompt.image = "grey"
        return replace(prompt, tools=[]) if "tools-in-template" in self.script.lacks else prompt

    def refusal(self, body: dict, prompt: model.Prompt) -> str:
        used = {*body, *(["images"] if prompt.image else [])}
        used.add(f"effort-{body.get('reasoning_effort')}")
        if any(role == "system" for role, _ in prompt.turns[1:]):
            used.add("system-notes")
        if self.has("refuses-tool-results") and prompt.turns[-1][0] == "tool":
            return "Unterminated string starting at: line 1 column 10"
        if len(prompt.text) // CHARS_PER_TOKEN + body["max_tokens"] > self.script.context:
            return f"This model's maximum context length is {self.script.context} tokens."
        return ", ".join(f"{name} is unknown here" for name in used & self.script.lacks)

    def cached_tokens(self, prompt: model.Prompt) -> int:
        """Also stores the prompt. A cache that ignores images hands back the one that it saw first."""
        if "prefix-cache" in self.script.lacks or (prompt.image and self.has("images-uncached")):
            return 0
        text, hits, image = prompt.text, 0, prompt.image
        digest = hash("" if self.has("cache-ignores-images") else image)
        for start in range(0, len(text) - BLOCK_CHARS, BLOCK_CHARS):
            digest = hash((digest, text[start : start + BLOCK_CHARS]))
            hits += digest in self.cache
            prompt.image = self.cache.setdefault(digest, image)
        return hits * BLOCK_CHARS // CHARS_PER_TOKEN

    async def respond(self, request, api, prompt):
        totals = Totals(len(prompt.text) // CHARS_PER_TOKEN, self.cached_tokens(prompt))
        self.longest_prompt_tokens = max(self.longest_prompt_tokens, totals.prompt)
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"}) if api.body.get("stream") else None
        if stream is not None:
            await stream.prepare(request)
            await self.send(stream, api.opening(totals))
        instant = self.script.instant_checks and "ignore_eos" not in api.body
        pace = 0 if instant else self.random.gauss(1, self.script.jitter)
        prefill_s = pace * (totals.prompt - totals.cached) / self.script.prefill_tok_s
        if self.has("prefill-blocks"):
            self.busy_until = asyncio.get_running_loop().time() + prefill_s
        await asyncio.sleep(prefill_s)
        pieces, totals.finish = self.cut(self.pieces(api.body, prompt, totals), api.body)
        totals.completion = len(pieces)
        async for chunk in self.paced(pieces, pace):
            if stream is not None:
                await self.send(stream, api.events(chunk))
        totals.hidden = {"usage"} if self.has("no-usage") else self.script.lacks
        if stream is None:
            return web.json_response(api.whole(pieces, totals))
        if not self.has("stream-ends-early"):
            await self.send(stream, api.closing(totals))
        return stream

    async def send(self, stream, events) -> None:
        try:
            await stream.write("".join(f": keep-alive\n\ndata: {json.dumps(event)}\n\n" for event in events).encode())
        except ConnectionError:
            if not self.has("ignores-cancel"):
                raise asyncio.CancelledError from None

    async def paced(self, pieces: list[Piece], pace: float):
        """Steps are due at set times, so that a late one does not delay the rest."""
        script, loop = self.script, asyncio.get_running_loop()
        due, start, size = loop.time(), 0, script.first_chunk_tokens
        while start < len(pieces):
            await asyncio.sleep(min(max(due, self.busy_until) - loop.time(), 1e6))
            chunk = pieces[start : start + size]
            self.count(len(chunk), drafted=start > 0)
            yield chunk
            start, size = start + size, script.tokens_per_step
            due = max(due, self.busy_until) + pace * (
                script.step_s + script.step_s_per_stream * (len(self.running) - 1)
            )

    def count(self, tokens: int, drafted: bool) -> None:
        self.counts["generation_tokens_total"] += tokens * (2 if self.has("other-users") else 1)
        if drafted and self.script.tokens_per_step > 1:
            self.counts["spec_decode_num_drafts_total"] += 1
            self.counts["spec_decode_num_draft_tokens_total"] += self.script.tokens_per_step
            self.counts["spec_decode_num_accepted_tokens_total"] += tokens - 1
            for at in range(self.script.tokens_per_step):
                self.counts[f'spec_decode_num_accepted_tokens_per_pos_total{{position="{at}"}}'] += at < tokens - 1

    def pieces(self, body: dict, prompt: model.Prompt, totals: Totals) -> list[Piece]:
        def tokens(kind: str, text: str, call: int = 0) -> list[Piece]:
            return [Piece(kind, match[0], call) for match in islice(TOKEN.finditer(text), body["max_tokens"] + 1)]

        streamed, long = body.get("stream"), totals.prompt > LONG_PROMPT_TOKENS
        thought = []
        if self.has("always-thinks") or (
            body.get("chat_template_kwargs", {}).get("thinking") and "thinking" not in self.script.lacks
        ):
            thought = tokens("text", "<think>Hm.</think>") if self.has("think-tags-leak") else tokens("thought", "Hm.")
        if streamed and self.has("stream-loses-thinking"):
            thought = []
        calls = model.calls(prompt, self.script.weak)[: 1 if streamed and self.has("stream-loses-a-call") else None]
        leaks = self.has("markup") or (streamed and self.has("markup-streamed")) or (long and self.has("markup-long"))
        if calls and leaks:
            return tokens("text", f"<\uff5cDSML\uff5ctool_calls>{calls[0][0]}")
        called = [[Piece("call", name, at), *tokens("arguments", text, at)] for at, (name, text) in enumerate(calls)]
        if calls and prompt.turns[-1][1].startswith("First say") and (streamed or not self.has("loses-prose")):
            thought += tokens("text", "I will look." + "\n\n" * (bool(streamed) and self.has("streams-the-gap")))
        return thought + (
            [piece for call in called for piece in call] or tokens("text", self.text(body, prompt, totals))
        )

    def text(self, body: dict, prompt: model.Prompt, totals: Totals) -> str:
        crowded = len(self.running) >= 3
        garbled = {
            "nan": True,
            "nan-in-batch": crowded,
            "nan-when-warm": totals.cached,
            "nan-when-long": totals.prompt > LONG_PROMPT_TOKENS,
            "nan-on-code": "```python" in prompt.text,
        }
        if any(self.has(fault) and applies for fault, applies in garbled.items()):
            return NAN
        if (
            self.has("wrong")
            or (self.has("wrong-in-batch") and crowded)
            or (self.has("wrong-when-warm") and totals.cached)
        ):
            return model.ENDLESS
        if "response_format" in body and not self.has("ignores-schema"):
            return '{"mood": "calm", "lamp_lit": true}'
        return model.answer(self.running[-1] if self.has("crossed-streams") else prompt, self.script.weak)

    def cut(self, pieces: list[Piece], body: dict) -> tuple[list[Piece], str]:
        kept = pieces[: body["max_tokens"]]
        text = "".join(piece.text for piece in kept)
        for stop in body.get("stop", []):
            if stop in text and not self.has("ignores-stop"):
                return [Piece("text", text[: text.index(stop) + len(stop) * self.has("keeps-stop")])], "stop"
        called = any(piece.kind == "call" for piece in kept)
        if len(kept) < len(pieces) and not self.has("cut-says-stop") and not (called and self.has("cut-call-is-whole")):
            return kept, "length"
        return kept, "tool_calls" if called and not self.has("call-says-stop") else "stop"


async def serve(port: int, script: dict) -> None:
    async with ScriptedServer(Script(**script)).serving(port):
        await asyncio.Event().wait()


if __name__ == "__main__":
    print("fast path armed", flush=True)
    asyncio.run(serve(int(sys.argv[1]), json.loads(sys.argv[2])))

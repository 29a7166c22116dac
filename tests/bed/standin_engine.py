#!/usr/bin/env python3
"""A STAND-IN for an inference engine, for faults and timings that a real one cannot be made to show on demand.

It uses only the standard library, so that it runs on a bare worker and in a bare container. A request steers it
with a `standin` object: silent_s, silent_before_headers_s, status, chunks, gap_s, thinking, die_after, allocate_mib.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--port", type=int)
parser.add_argument("--rank", "--node-rank", type=int, default=0)
parser.add_argument("--name", default="standin-model")
parser.add_argument("--boot-s", type=float, default=0)
parser.add_argument("--gap-s", type=float, default=0, help="between the words of a stream")
parser.add_argument("--die", default="", help="ranks that die during the start, as RANK:SECONDS,...")
parser.add_argument("--die-if", type=Path, help="die during the start if this file exists")
parser.add_argument("--fail-with", help="end the start with this error, but only on dummy weights")
parser.add_argument("--die-over", type=int, default=2**30, help="die of a prompt with more tokens")
parser.add_argument("--straggler", action="store_true", help="leave a child in a session of its own")
parser.add_argument("--mute", action="store_true", help="answer, but with no token")
parser.add_argument("--prompt-kib", type=int, default=0, help="memory that a prompt token really takes")
parser.add_argument("--chat-template", type=Path, help="its text opens each whole reply")
parser.add_argument("--tokenize", action="store_true")
parser.add_argument("--journal", type=Path, help="gets a line for each POST: its path and its X-Soak-Id")
parser.add_argument("--uds", help="listen on this socket and on no port, as vLLM does")
parser.add_argument("--api-key-file", "--config", type=Path, help="ask for the key that is its last word, and print it")
options, extra = parser.parse_known_args()

KEY = options.api_key_file and options.api_key_file.read_text().split()[-1]
seen = {"requests": [], "cancelled": 0, "tokenized": 0, "generated": 0, "most_held": 0, "held": 0}
one_prefill_at_a_time = threading.Lock()


def prompt_tokens(body):
    return sum(len(str(message["content"]).split()) for message in body.get("messages", []))


@contextlib.contextmanager
def holding(size):
    seen["held"] += size
    seen["most_held"] = max(seen["most_held"], seen["held"])
    memory = b"\1" * size
    yield
    del memory
    seen["held"] -= size


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = not options.uds

    def log_message(self, *_):
        pass

    def parse_request(self):
        if not super().parse_request():
            return False
        if KEY and self.headers["Authorization"] != f"Bearer {KEY}":
            self.send_error(401)
            return False
        return True

    def reply(self, body, status=200, kind="application/json"):
        data = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        if self.path == "/v1/models":
            self.reply({"object": "list", "data": [{"id": options.name, "object": "model", "max_model_len": 65536}]})
        elif self.path == "/metrics":
            counters = {"generation_tokens": seen["generated"], "prompt_tokens": 0}
            counters |= {"spec_decode_num_draft_tokens": 100, "spec_decode_num_accepted_tokens": 62}
            lines = [f'vllm:{name}_total{{engine="0"}} {count}.0\n' for name, count in counters.items()]
            self.reply("".join(lines), kind="text/plain")
        elif self.path in ("/v1/seen", "/sleep"):
            self.reply(seen)
        else:
            self.reply({"detail": "Not Found"}, 404)

    def do_POST(self):
        if options.journal:
            with options.journal.open("a") as journal:
                journal.write(f"{self.path} {self.headers.get('X-Soak-Id', '')}\n")
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(raw)
        if self.path == "/tokenize":
            seen["tokenized"] += 1
            return self.reply({"count": prompt_tokens(body)}, 200 if options.tokenize else 404)
        seen["requests"] = [*seen["requests"][-19:], {"raw": raw[:2000].decode(), "headers": dict(self.headers)}]
        try:
            self.generate(body, body.get("standin", {}))
        except ConnectionError:
            seen["cancelled"] += 1
            self.close_connection = True

    def generate(self, body, script):
        if prompt_tokens(body) > options.die_over:
            print("RuntimeError: the fault of a long prompt", flush=True)
            os._exit(3)
        if body.get("chat_template_kwargs", {}).get("thinking"):
            script["thinking"] = "reasoning"
        time.sleep(script.get("silent_before_headers_s", 0))
        if body.get("reasoning_effort") in ("medium", "minimal"):
            return self.reply({"error": {"message": f"Invalid reasoning effort: {body['reasoning_effort']}"}}, 400)
        if body.get("model") != options.name or "status" in script:
            error = {"message": "the stand-in refuses", "code": "refused"}
            return self.reply({"error": error}, script.get("status", 404))
        if body.get("stream"):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
        size = script.get("allocate_mib", 0) * 2**20 + options.prompt_kib * 1024 * prompt_tokens(body)
        with holding(size), contextlib.nullcontext() if options.prompt_kib else one_prefill_at_a_time:
            time.sleep(script.get("silent_s", 0))
        if not body.get("stream"):
            return self.whole(body, script)
        for event in self.anthropic(script) if self.path == "/v1/messages" else self.openai(body, script):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
        self.wfile.write(b"0\r\n\r\n")

    def whole(self, body, script):
        seen["generated"] += 1
        if self.path == "/v1/messages":
            return self.reply({"type": "message", "model": options.name, "content": [{"type": "text", "text": "word"}]})
        opening = options.chat_template.read_text() if options.chat_template else ""
        message = {"role": "assistant", "content": "" if options.mute else opening + "word"}
        if "thinking" in script:
            message[script["thinking"]] = "hmm"
        usage = {"prompt_tokens": prompt_tokens(body), "completion_tokens": int(not options.mute)}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        self.reply({"id": "c", "object": "chat.completion", "model": options.name, "choices": choices, "usage": usage})

    def words(self, script):
        for count in range(script.get("chunks", 3)):
            if count == script.get("die_after"):
                os._exit(3)
            time.sleep(script.get("gap_s", options.gap_s))
            seen["generated"] += 1
            yield "word "

    def openai(self, body, script):
        def chunk(delta, finish=None):
            head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": options.name}
            choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
            return f"data: {json.dumps(head | {'choices': choices})}\n\n".encode()

        yield chunk({"role": "assistant", "content": ""})
        if "thinking" in script:
            yield chunk({script["thinking"]: "hmm"})
        yield from (chunk({"content": word}) for word in self.words(script))
        yield chunk({}, "stop")
        if body.get("stream_options", {}).get("include_usage"):
            usage = {"prompt_tokens": prompt_tokens(body), "completion_tokens": script.get("chunks", 3)}
            yield f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n".encode()
        yield b"data: [DONE]\n\n"

    def anthropic(self, script):
        def event(kind, **fields):
            return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()

        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": "m", "type": "message", "role": "assistant", "model": options.name, "content": []}
        yield event("message_start", message=message | {"usage": usage})
        yield event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        for word in self.words(script):
            yield event("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
        yield event("content_block_stop", index=0)
        yield event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
        yield event("message_stop")


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def main():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # A container's first process has no default action.
    print(f"rank {options.rank} extra {json.dumps([os.fsencode(word).hex() for word in extra])}", flush=True)
    print(f"rank {options.rank} env {json.dumps(dict(os.environ))}", flush=True)
    if options.straggler:
        print(f"straggler {subprocess.Popen(['sleep', '600'], start_new_session=True).pid}", flush=True)
    deaths = dict(each.split(":") for each in options.die.split(",") if each)
    if str(options.rank) in deaths or (options.die_if and options.die_if.exists()):
        time.sleep(float(deaths.get(str(options.rank), 0)))
        sys.exit(f"RuntimeError: the fault of rank {options.rank}")
    if options.fail_with and "dummy" in extra:
        sys.exit(options.fail_with)
    time.sleep(options.boot_s)
    if options.rank:
        threading.Event().wait()
    if KEY:
        print(f"serving with api_key={KEY}", flush=True)
    kind, address = (ThreadingUnixStreamServer, options.uds) if options.uds else (Server, ("127.0.0.1", options.port))
    kind(address, Handler).serve_forever()


if __name__ == "__main__":
    main()

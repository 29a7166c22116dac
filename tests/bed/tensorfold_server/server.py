"""The routes. A request's `standin` object can ask for other cuts: `piece` characters an event, and `ascii` escapes."""

import argparse
import json
import os
import signal
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from . import model, replies, requests

ROUTES = {
    "/v1/chat/completions": (requests.from_chat, replies.Chat),
    "/v1/messages": (requests.from_messages, replies.Messages),
    "/v1/responses": (requests.from_responses, replies.Responses),
    "/v1/messages/count_tokens": (requests.from_messages, replies.Messages),
    "/tokenize": (lambda body: {"messages": [{"role": "user", "content": body.get("prompt")}]} | body, replies.Chat),
}
parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--name", default="standin-model")
parser.add_argument("--context", type=int, default=262144)
parser.add_argument("--boot-file", type=Path, help="if it exists, it holds the seconds that a start takes")
parser.add_argument("--stall-file", type=Path, help="while it exists, the reply to a tool's result stops halfway")


def cut(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, body, status=200):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        path, _, last = self.path.partition("?last=")
        if path == "/v1/models":
            self.reply({"object": "list", "data": [{"id": self.server.options.name, "owned_by": "tensorfold"}]})
        elif path == "/v1/seen":
            self.reply(self.server.seen[-int(last or 0) :])
        else:
            self.reply({"error": {"message": "not found"}}, 404)

    def do_POST(self):
        raw, path = self.rfile.read(int(self.headers["Content-Length"])), self.path.partition("?")[0]
        if path not in ROUTES:
            return self.reply({"error": {"message": "not found"}}, 404)
        self.seen = {"path": path, "raw": raw.decode()}
        self.server.seen.append(self.seen)
        del self.server.seen[:-100]
        translate, form = ROUTES[path]
        try:
            prompt = model.Prompt(chat := translate(json.loads(raw)))
            self.seen |= {"prompt": prompt.text, "forged": prompt.forged}
            if path == "/tokenize":
                self.reply({"count": prompt.tokens, "max_model_len": self.server.options.context})
            elif path.endswith("/count_tokens"):
                self.reply({"input_tokens": prompt.tokens})
            else:
                self.generate(form, chat, prompt)
        except requests.Refused as refusal:
            self.seen["refused"] = refusal.error["message"]
            self.reply(form.error_body(refusal.error), 400)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            self.reply(form.error_body(requests.Refused(f"malformed request: {error!r}").error), 400)
        except ConnectionError:
            self.close_connection = True

    def generate(self, form, chat, prompt):
        options, script, limit = self.server.options, chat.get("standin", {}), chat.get("max_tokens")
        too_long = None
        if prompt.tokens + (limit or 1) > options.context:
            message = f"This server's maximum context length is {options.context} tokens, and the request exceeds the"
            too_long = requests.Refused(f"{message} context window.", code="context_length_exceeded", param="messages")
        answer, size = model.answer(prompt, chat), script.get("piece")
        pieces = [("thought", text) for text in cut(answer.thought, size or 3)]
        # A whole reply loses its prose if it has a call.
        pieces += [("text", text) for text in cut(answer.text, size or 3) if chat.get("stream") or not answer.calls]
        for name, arguments in answer.calls:
            text = json.dumps(arguments, ensure_ascii=script.get("ascii", False))
            pieces.append(("call", name, cut(text, size or len(text))))
        finish = "length" if limit and len(pieces) > limit else "tool_calls" if answer.calls else "stop"
        reply = form(options.name, prompt.tokens, len(pieces := pieces[:limit]), finish)
        if chat.get("stream"):
            events = reply.events(self.paced(pieces, prompt), chat, too_long and too_long.error)
            return self.stream(events, script.get("ascii", False))
        if too_long:
            raise too_long
        self.reply(reply.whole(pieces))

    def paced(self, pieces, prompt):
        for position, piece in enumerate(pieces):
            stall_file = self.server.options.stall_file
            while stall_file and prompt.calls and position == len(pieces) // 2 and stall_file.exists():
                self.seen["stalled"] = True
                time.sleep(0.05)
            yield piece

    def stream(self, events, ascii_only):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = event if event == "[DONE]" else json.dumps(event, ensure_ascii=ascii_only)
            content = f"{name}data: {data}\n\n".encode(errors="backslashreplace")
            self.wfile.write(b"%x\r\n%s\r\n" % (len(content), content))
        self.wfile.write(b"0\r\n\r\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, options):
        super().__init__(("127.0.0.1", options.port), Handler)
        self.options, self.seen = options, []


def main():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # A container's first process has no default action.
    options = parser.parse_args()
    if options.boot_file and options.boot_file.exists():
        time.sleep(float(options.boot_file.read_text()))
    Server(options).serve_forever()

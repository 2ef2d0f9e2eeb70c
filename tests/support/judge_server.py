"""A server with OpenAI's chat API on this machine, whose answers a test scripts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Asked(NamedTuple):
    path: str
    headers: dict
    body: dict

    @property
    def text(self):
        content = self.body["messages"][-1]["content"]
        return content if isinstance(content, str) else content[-1]["text"]

    @property
    def case(self):
        return json.JSONDecoder().raw_decode(self.text)[0]

    def verdict(self, verdict):
        return self.text.splitlines()[-1].replace("...", str(verdict))


def reply(content, finish_reason="stop"):
    return 200, {}, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


def by_length(asked):
    """Scores a completion by its length, or ranks the longest first."""
    if candidates := asked.case.get("candidates"):
        order = sorted(candidates, key=lambda label: (-len(str(candidates[label])), str(candidates[label])))
        return reply(f"Longer is better.\n{asked.verdict(' > '.join(order))}")
    return reply(f"It has some length.\n{asked.verdict(min(10, len(asked.case['completion'])))}")


class JudgeServer(ThreadingHTTPServer):
    """`answer(asked)` returns a status, headers and a body, or `None` to hang up. Those in `first` come before it."""

    daemon_threads, request_queue_size = True, 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer, self.first, self.asked = by_length, [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client may hang up."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = Asked(self.path, dict(self.headers), json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.asked.append(asked)
        if answer := self.server.first.pop(0) if self.server.first else self.server.answer(asked):
            status, headers, body = answer
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass

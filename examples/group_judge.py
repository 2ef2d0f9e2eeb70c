"""An LLM judge that ranks each group in one request. Run `python examples/group_judge.py [policy]`.

The judge here is a mock chat server on this machine, which prefers short answers and is busy at every third request.
For a real one, give `Judge` the address of any server with OpenAI's chat API, and the name of its model.
"""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import lightning as L

from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.rewards import Judge, Reward


def mock_reply(request):
    """The request starts with the case as JSON, and its last line is the form of the verdict."""
    candidates = json.JSONDecoder().raw_decode(request)[0]["candidates"]
    ranking = " > ".join(sorted(candidates, key=lambda label: len(str(candidates[label]))))
    return "Shorter is better.\n" + request.splitlines()[-1].replace("...", ranking)


@contextmanager
def mock_chat_server():
    requests = count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            if next(requests) % 3 == 0:
                self.send_error(429)
                return
            reply = {"content": mock_reply(messages[-1]["content"])}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": reply}]}).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def main(policy="HuggingFaceTB/SmolLM2-135M-Instruct"):
    questions = ["What is a prime?", "Why is the sky blue?", "Who was Euler?", "What is a verb?"]
    data = RLDataModule(train=[{"prompt": [{"role": "user", "content": text}]} for text in questions], batch_size=2)
    with mock_chat_server() as url:
        judge = Reward(Judge("The best answer is right and brief.", url, "mock", rank=True), on_failure="unscored")
        model = GRPO(policy, rewards=judge, group_size=4, lr=1e-5, sampling=Sampling(max_new_tokens=24))
        L.Trainer(max_steps=3, enable_checkpointing=False).fit(model, data)


if __name__ == "__main__":
    main(*sys.argv[1:2])

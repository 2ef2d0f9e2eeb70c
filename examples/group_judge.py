"""An LLM judge that ranks each group in one request. Run `python examples/group_judge.py [policy]`.

The judge here is a mock chat server on this machine, which prefers short answers and refuses every third request. For a
real one, give `Judge` the address of any server with OpenAI's chat API, and the name of its model.
"""

import asyncio
import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.request import ProxyHandler, Request, build_opener

import lightning as L

from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.rewards import Reward

INSTRUCTION = "Rank the answers to the question. Reply with only a JSON list of their places from 0, the best first."


class Judge:
    """Scores a group from 1 for its best completion down to 0 for its worst."""

    def __init__(self, url, model):
        self.url, self.model = url, model

    async def __call__(self, prompts, completions):
        case = {"question": prompts[0][-1]["content"], "answers": [turns[-1]["content"] for turns in completions]}
        ranking = json.loads(await asyncio.to_thread(self.ask, json.dumps(case)))
        if sorted(ranking) != list(range(len(completions))):
            raise ValueError(f"The judge's {ranking} doesn't rank each answer once.")
        return [1 - ranking.index(place) / max(len(ranking) - 1, 1) for place in range(len(ranking))]

    def ask(self, text):
        messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}]
        body = json.dumps({"model": self.model, "messages": messages}).encode()
        request = Request(f"{self.url}/chat/completions", body, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)["choices"][0]["message"]["content"]


@contextmanager
def mock_chat_server():
    requests = count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            if next(requests) % 3 == 0:
                self.send_error(429)
                return
            answers = json.loads(messages[-1]["content"])["answers"]
            ranking = sorted(range(len(answers)), key=lambda place: len(answers[place]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": json.dumps(ranking)}}]}).encode())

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
        judge = Reward(Judge(url, "mock"), per_group=True, concurrency=8, timeout=60, on_failure="unscored")
        model = GRPO(policy, rewards=judge, group_size=4, lr=1e-5, sampling=Sampling(max_new_tokens=24))
        L.Trainer(max_steps=3, enable_checkpointing=False).fit(model, data)


if __name__ == "__main__":
    main(*sys.argv[1:2])

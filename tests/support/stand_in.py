"""A small server that answers as vLLM does, on a real transformers model, and fails on request."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GENERATE = "/inference/v1/generate"


class StandIn(ThreadingHTTPServer):
    """`fault(path, body)` may wait, or return a status and an answer in place of the real ones."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, name, tempered=True, seconds_a_token=0.0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.tempered, self.seconds_a_token = name, tempered, seconds_a_token
        self.url, self.tokenizer = f"http://127.0.0.1:{self.server_port}", AutoTokenizer.from_pretrained(name)
        self.lock, self.running = threading.Lock(), threading.Event()
        self.fault, self.calls = lambda path, body: None, []
        self.restart()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client may hang up."""

    def restart(self):
        with self.lock:
            self.model, self.adapters, self.version = self.load(), {}, "default"
        self.running.set()

    def load(self):
        return AutoModelForCausalLM.from_pretrained(self.name)

    def bodies(self, path):
        return [body for called, body in self.calls if called == path]

    def answer(self, path, body):
        self.calls.append((path, body))
        if instead := self.fault(path, body):
            return instead
        if path == GENERATE:
            return self.generate(body)
        with self.lock:
            return self.control(path, body)

    def control(self, path, body):
        if path == "/weight_info":
            return 200, {"weight_version": self.version}
        if path == "/is_paused":
            return 200, {"is_paused": not self.running.is_set()}
        if path == "/pause?mode=keep&clear_cache=true":
            self.running.clear()
        elif path == "/resume":
            self.running.set()
        elif path == "/update_weight_version":
            self.version = body["new_version"]
        elif path == "/collective_rpc":
            for file in Path(body["kwargs"]["weights_path"]).glob("*.safetensors"):
                assert not self.model.load_state_dict(load_file(file), strict=False).unexpected_keys
        elif path == "/v1/load_lora_adapter":
            self.adapters[body["lora_name"]] = PeftModel.from_pretrained(self.load(), body["lora_path"])
        elif path == "/v1/unload_lora_adapter":
            del self.adapters[body["lora_name"]]
        else:
            return 404, {"detail": "Not Found"}
        return 200, {}

    def generate(self, body):
        if body["model"] and body["model"] not in self.adapters:
            return 404, {"error": {"message": "The model does not exist."}}
        settings, tokens, logprobs, spans, reason = body["sampling_params"], [], [], [], "length"
        random = torch.Generator().manual_seed(settings["seed"])
        while len(tokens) < settings["max_tokens"] and reason == "length":
            time.sleep(self.seconds_a_token)
            self.running.wait()
            with self.lock, torch.no_grad():
                if not self.running.is_set():
                    continue
                model = self.adapters.get(body["model"], self.model)
                logits = model(torch.tensor([body["token_ids"] + tokens])).logits[0, -1]
                spans.append({"version": self.version, "start": len(tokens), "end": len(tokens) + 1})
            tempered = logits / (settings["temperature"] or 1)
            if settings["top_k"]:
                tempered = tempered.where(tempered >= tempered.topk(settings["top_k"]).values[-1], -torch.inf)
            token = tempered.softmax(0).multinomial(1, generator=random) if settings["temperature"] else logits.argmax()
            tokens.append(token.item())
            logprobs.append({"logprob": (tempered if self.tempered else logits).log_softmax(0)[token].item()})
            text = self.tokenizer.decode(tokens)
            if tokens[-1] in settings["stop_token_ids"] or any(stop in text for stop in settings["stop"]):
                reason = "stop"
        choice = {"token_ids": tokens, "logprobs": {"content": logprobs}, "weight_versions": spans}
        return 200, {"choices": [choice | {"finish_reason": reason}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(self.path, json.loads(body or "null"))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass

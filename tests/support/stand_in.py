"""A small server that answers as vLLM does, on a real transformers model, and fails on request."""

import io
import json
import threading
import time
from base64 import b64decode, b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

GENERATE = "/inference/v1/generate"
RENDER = "/v1/chat/completions/render"


class StandIn(ThreadingHTTPServer):
    """`fault(path, body)` may wait, or return a status and an answer in place of the real ones."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, name, tempered=True, seconds_a_token=0.0, **processor_kwargs):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.tempered, self.seconds_a_token = name, tempered, seconds_a_token
        self.url, self.tokenizer = f"http://127.0.0.1:{self.server_port}", AutoTokenizer.from_pretrained(name)
        self.sees = hasattr(AutoConfig.from_pretrained(name), "vision_config")
        self.processor = AutoProcessor.from_pretrained(name, **processor_kwargs) if self.sees else None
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
        return (AutoModelForImageTextToText if self.sees else AutoModelForCausalLM).from_pretrained(self.name)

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
        if path == RENDER:
            return self.render(body["messages"])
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
                missing, unexpected = self.model.load_state_dict(load_file(file), strict=False)
                assert not unexpected
                for name in (name for name in missing if "vision" in name):  # A reload leaves these unset.
                    self.model.get_parameter(name).data.zero_()
        elif path == "/v1/load_lora_adapter":
            self.adapters[body["lora_name"]] = PeftModel.from_pretrained(self.load(), body["lora_path"])
        elif path == "/v1/unload_lora_adapter":
            del self.adapters[body["lora_name"]]
        else:
            return 404, {"detail": "Not Found"}
        return 200, {}

    def render(self, messages):
        data = b64decode(messages[0]["content"][0]["image_url"]["url"].partition(",")[2])
        made = self.processor(images=[Image.open(io.BytesIO(data))], text="a<image>b", return_tensors="pt")
        ids = made["input_ids"][0].tolist()
        is_embed = [token == self.model.config.image_token_id for token in ids[1:-1]]
        torch.save({name: made[name] for name in made if name.startswith("pixel")}, file := io.BytesIO())
        features = {
            "mm_hashes": str(hash(data)),
            "mm_placeholders": {"offset": 1, "length": len(is_embed), "is_embed": is_embed},
            "kwargs_data": b64encode(file.getvalue()).decode(),
        }
        return 200, {"token_ids": ids, "features": {name: {"image": [each]} for name, each in features.items()}}

    def inputs(self, ids, features):
        """As in vLLM, a picture's features go where the request says, whatever tokens stand there."""
        if not features:
            return {"input_ids": torch.tensor([ids])}
        embeddings = self.model.get_input_embeddings()(torch.tensor(ids))
        for place, data in zip(features["mm_placeholders"]["image"], features["kwargs_data"]["image"], strict=True):
            seen = self.model.get_image_features(**torch.load(io.BytesIO(b64decode(data))), return_dict=True)
            is_embed = torch.tensor(place["is_embed"] or [True] * place["length"])
            embeddings[place["offset"] :][: place["length"]][is_embed] = torch.cat(list(seen.pooler_output))
        return {"inputs_embeds": embeddings[None]}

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
                logits = model(**self.inputs(body["token_ids"] + tokens, body.get("features"))).logits[0, -1]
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

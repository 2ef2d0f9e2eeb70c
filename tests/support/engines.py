"""What the tests of the stand-in server and of the real vLLM share."""

import shutil
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from lit_rl import GRPO, PPO, LoRA
from tests.support.cli import write_config
from tests.support.processes import free_port, started
from tests.support.runs import TOKENIZER, Echo, make_data, make_module
from tests.support.tiny import save_model

SMALL = {"enforce_eager": True, "kv_cache_memory_bytes": 2**25, "max_num_seqs": 32}


def save_policy(folder, family="llama", **overrides):
    """With heads of a size that vLLM's kernels take, and tied weights, whose transfer can go wrong unseen."""
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    return save_model(folder, family, TOKENIZER, **sizes | overrides)


@contextmanager
def real_server(folder, policy, data=None, **settings):
    """Started by `lit-rl serve`."""
    if shutil.which("vllm") is None:
        pytest.skip("needs vLLM")
    url = f"http://127.0.0.1:{free_port()}"
    sampler = {"class_path": "lit_rl.samplers.VLLMServer", "init_args": {"url": url}}
    arguments = {"policy": policy, "rewards": "lit_rl.rewards.last_number", "sampler": sampler, **settings}
    write_config(arguments, folder / "run.yaml", trainer={"precision": "32-true"}, **{"data": data} if data else {})
    small = [f"--{name}" if value is True else f"--{name}={value}" for name, value in SMALL.items()]
    serve = ["serve", "-c", folder / "run.yaml", "--", *small, "--distributed-executor-backend=uni"]
    with started("-m", "lit_rl", *serve, log=folder / "log.txt") as process:
        while not _answers(url):
            assert process.poll() is None, (folder / "log.txt").read_text()[-5000:]
            time.sleep(0.5)
        yield url


def _answers(url):
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health"):
        return True
    return False


def _run(algorithm, policy, sampler, **settings):
    return make_module(algorithm, policy, sampler=sampler, group_size=2, **settings), make_data(validate=True)


ON_ENGINES = [  # LoRA comes first, as it needs a server's starting weights. Stale draws repeat only if no weight moves
    partial(_run, GRPO, lora=LoRA(rank=2), lr=1e-2),
    partial(_run, PPO, environment=Echo),
    partial(_run, GRPO, max_staleness=1, lr=0.0),
]

"""What sampling ahead gains when sampling and training take equally long: `python -m benchmarks.staleness`.

A real Trainer runs a tiny model. A stand-in server and a pause in each update take the place of the GPUs' work.
"""

import argparse
import copy
import tempfile
import threading
import time
import warnings

from lightning import Callback, Trainer
from transformers import LlamaConfig

from benchmarks.results import QUIET
from benchmarks.synthetic import random_rows, save_policy
from lit_rl import GRPO, RLDataModule
from lit_rl.samplers import Completion, Progress, RemoteSampler
from lit_rl.types import StopReason

PROMPTS, GROUP, WARM_UP = 4, 8, 2
CONFIG = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)


class Server(RemoteSampler):
    """Works off one request at a time, whichever rollout it is of."""

    def __init__(self, seconds_a_request):
        self.seconds, self.lock, self.shared, self.due = seconds_a_request, threading.Lock(), {"free": 0.0}, []

    def session(self):
        view = copy.copy(self)
        view.due = []
        return view

    def update_weights(self, policy, version):
        self.shared["version"] = version

    def submit(self, request):
        with self.lock:
            self.shared["free"] = max(self.shared["free"], time.monotonic()) + self.seconds
            turn = (2 + request.episode[-1],), None, None, StopReason.LENGTH, (self.shared["version"],)
            self.due.append((self.shared["free"], Completion(request.episode, *turn)))

    def poll(self):
        time.sleep(0.005)
        done = [completion for due, completion in self.due if due <= time.monotonic()]
        del self.due[: len(done)]
        return Progress(done, len(done), len(self.due))


class Update(Callback):
    def __init__(self, seconds):
        self.seconds, self.ends = seconds, []

    def on_before_optimizer_step(self, *_):
        time.sleep(self.seconds)

    def on_train_batch_end(self, *_):
        self.ends.append(time.monotonic())


def steps_a_minute(policy, staleness, seconds, steps):
    def reward(completions):
        return [float(text) for text in completions]

    sampler, update = Server(seconds / (PROMPTS * GROUP)), Update(seconds)
    module = GRPO(policy, rewards=reward, group_size=GROUP, sampler=sampler, max_staleness=staleness, compile=False)
    trainer = Trainer(accelerator="cpu", max_steps=WARM_UP + steps, callbacks=[update], **QUIET)
    trainer.fit(module, RLDataModule(random_rows(CONFIG, 64, 8), batch_size=PROMPTS))
    return 60 * steps / (update.ends[-1] - update.ends[WARM_UP - 1])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="That sampling takes, and that an update does.")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as policy, warnings.catch_warnings(action="ignore"):
        save_policy(policy, CONFIG)
        rates = [steps_a_minute(policy, staleness, options.seconds, options.steps) for staleness in (0, 1, 2)]
    for staleness, rate in enumerate(rates):
        print(f"max_staleness={staleness}: {rate:.1f} steps a minute, {rate / rates[0]:.2f} times")


if __name__ == "__main__":
    main()

"""The host's own work in a step, all of which a GPU would wait for: `python -m benchmarks.host`.

A real Trainer runs GRPO with a KL term and the callbacks of `lit-rl fit`. The sampler hands back prose at once, and a
forward pass stops when its prefix tree is built. Each case has a process of its own, and is timed in CPU seconds.
"""

import argparse
import cProfile
import multiprocessing
import random
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from io import StringIO
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from unittest.mock import patch

from lightning import Callback, Trainer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks.measure import peak_gb
from benchmarks.results import print_table
from lit_rl import GRPO, EpisodeLimits, RLDataModule, Sampling, StopReason, callbacks
from lit_rl.envs import StepResult
from lit_rl.models.scorer import Scores, TokenScorer
from lit_rl.samplers import Completion, Progress, Sampler

PROSE = " ".join(text for _, text in sorted(topics.items())).split()  # the words of Python's own manual
GROUP, PROMPT_WORDS, REPLY_WORDS, LONGEST = 8, 140, 70, 16_384
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Case:
    """An episode's turns share its `tokens`. A step's first turn has `longest` instead, if that is set."""

    turns: int = 1
    longest: int | None = None
    tokens: int = 512
    episodes: int = 2048


CASES = {"single": Case(), "four_turns": Case(turns=4), "long_tail": Case(longest=LONGEST)}


def prose(words, seed):
    start = random.Random(seed).randrange(len(PROSE) - words)
    return " ".join(PROSE[start : start + words])


class Reciter(Sampler):
    """Answers every request with a stretch of prose. Like the local sampler, it asks for lockstep."""

    lockstep = True

    def __init__(self, case, tokenizer):
        self.case, self.end = case, tokenizer.eos_token_id
        self.ids = tuple(tokenizer.encode(" ".join(PROSE)))
        self.numbers = tuple(0.1 + token % 97 / 97 for token in self.ids)
        self.logprobs = tuple(-number for number in self.numbers)
        self.draw, self.done = random.Random(0), []

    def update_weights(self, policy, version):
        self.version, self.longest = version, self.case.longest

    def submit(self, request):
        length, self.longest = self.longest or self.case.tokens // self.case.turns, None
        start = self.draw.randrange(len(self.ids) - length)
        span = slice(start, start + length)
        turn = self.ids[span][:-1] + (self.end,), self.logprobs[span], self.numbers[span]  # noqa: RUF005
        self.done.append(Completion(request.episode, *turn, StopReason.STOP_TOKEN, (self.version,) * length))

    def poll(self):
        done, self.done = self.done, []
        return Progress(done, sum(len(each.tokens) for each in done), 0)


class Correspondent:
    def reset(self, row, seed):
        return None

    def step(self, text):
        return StepResult(prose(REPLY_WORDS, text[:40]), reward=len(text) % 2)


def length_reward(completions):
    """It costs nothing, and differs within every group, so that no episode is skipped."""
    return [len(text) / 1000 for text in completions]


def pack_only(network, pack, *args, **kwargs):
    """In place of `TokenScorer.forward`: the same score for each action token, with a gradient for one weight."""
    return Scores(next(network.parameters()).flatten()[0].expand(len(pack.packed.fan_out)) - 1)


class Clock(Callback):
    """Stubs the models out once they are warm, and times each step from the end of the last."""

    def __init__(self, profile):
        self.profile, self.stack, self.seconds = profile, ExitStack(), []

    def on_train_start(self, *_):
        self.stack.enter_context(patch.object(TokenScorer, "forward", pack_only))
        if self.profile:
            profiler = cProfile.Profile()
            self.stack.callback(profiler.dump_stats, self.profile)
            self.stack.enter_context(profiler)
        self.memory, self.start = peak_gb(), time.process_time()

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.seconds.append(time.process_time() - self.start)
        self.tokens = sum(len(step.action_ids) for episode in outputs["rollout"].episodes for step in episode.steps)
        self.start = time.process_time()

    def teardown(self, *_, **__):
        self.stack.close()


def make_policy():
    """A model that is too small to matter, and a byte-level BPE tokenizer with a chat template."""
    core, special = Tokenizer(models.BPE()), ["<|im_start|>", "<|im_end|>"]
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    options = {"special_tokens": special, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    core.train_from_iterator([" ".join(PROSE)], trainers.BpeTrainer(vocab_size=2048, show_progress=False, **options))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special[1], chat_template=CHATML)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=2 * LONGEST, eos_token_id=1, **sizes)
    return AutoModelForCausalLM.from_config(config), tokenizer


def measure(case, steps, profile=None):
    """Return a step's sampled tokens and median CPU seconds, and the GB that the steps added to the process's peak."""
    (policy, tokenizer), prompts, clock = make_policy(), case.episodes // GROUP, Clock(profile)
    rows = [{"prompt": [{"role": "user", "content": prose(PROMPT_WORDS, row)}]} for row in range(prompts * steps)]
    module = GRPO(
        policy,
        tokenizer=tokenizer,
        rewards=length_reward,
        group_size=GROUP,
        kl_coef=0.04,
        sampling=Sampling(case.longest or case.tokens),
        sampler=Reciter(case, tokenizer),
        micro_batch_tokens=LONGEST,
        compile=False,
        **({"environment": Correspondent, "limits": EpisodeLimits(case.turns)} if case.turns > 1 else {}),
    )
    usual = [callbacks.Progress(), callbacks.Summary(), callbacks.EpisodeLog(), callbacks.SampleLog()]
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
    ):
        settings = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "default_root_dir": folder}
        trainer = Trainer(max_steps=steps, callbacks=[*usual, clock], **settings)
        trainer.fit(module, RLDataModule(rows, batch_size=prompts))
    return clock.tokens, median(clock.seconds), peak_gb() - clock.memory


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--episodes", type=int, default=Case.episodes)
    parser.add_argument("--tokens", type=int, default=Case.tokens, help="that an episode samples")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--profile", type=Path, help="a folder for each case's cProfile file")
    options, rows = parser.parse_args(arguments), []
    for name in options.cases:
        case = replace(CASES[name], episodes=options.episodes, tokens=options.tokens)
        profile = options.profile and options.profile / f"{name}.prof"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            tokens, seconds, memory = process.submit(measure, case, options.steps, profile).result()
        rows.append([name, f"{tokens:,}", f"{seconds:.2f}", f"{1e6 * seconds / tokens:.2f}", f"{memory:.2f}"])
    print_table(["Case", "Tokens a step", "CPU seconds a step", "For a million tokens", "GB added"], rows)


if __name__ == "__main__":
    main()

"""Two tasks whose levels run from easy to hard in equal shares. Each row has a `level` and a `solution`."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from operator import add, mul, sub
from string import digits

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.workloads import SMOL
from lit_rl.rewards import last_number

LENGTHS = range(3, 11)
OPERATIONS = {"+": add, "-": sub, "*": mul}
DIGITS = range(1, 4)
WARM_STEPS, WARM_BATCH = 200, 32


@dataclass(frozen=True)
class Task:
    """What all the methods share.

    Attributes:
        levels: What `draw` takes.
        draw: Makes a random row of a level.
        reward: Gives 0 or 1.
        policy: The model to begin with. Without one, a tiny model gets a warm start.
        rows: How many rows of each level are trained on, and how many are held out.
        prompts: How many prompts a step trains on.
        episodes: How many episodes a run may play.
        validations: How often in those it is validated, besides at its start.
    """

    levels: list
    draw: Callable
    reward: Callable
    policy: str | None
    rows: tuple[int, int]
    prompts: int
    episodes: int
    validations: int
    lr: float
    max_new_tokens: int

    def split(self):
        """The training rows and the held-out rows, which are always the same."""
        generator, training, held_out = random.Random(0), [], []
        for level in self.levels:
            found = {}
            while len(found) < sum(self.rows):
                row = self.draw(level, generator)
                found[row["solution"]] = row
            training += [*found.values()][: self.rows[0]]
            held_out += [*found.values()][self.rows[0] :]
        return training, held_out


def reversal(length, generator):
    text = "".join(generator.choices(digits, k=length))
    return {"prompt": f"{text}=", "answer": text[::-1], "solution": text[::-1], "level": length}


def exact(completions, answer):
    return [float(text == right) for text, right in zip(completions, answer, strict=True)]


def calculation(level, generator):
    sign, size = level
    # The larger number comes first, so that 12 + 34 in training can't give away 34 + 12.
    b, a = sorted(generator.randrange(10 ** (size - 1), 10**size) for _ in range(2))
    answer = str(OPERATIONS[sign](a, b))
    return {
        "prompt": [{"role": "user", "content": f"What is {a} {sign} {b}?"}],
        "answer": answer,
        "solution": f"{a} {sign} {b} = {answer}",
        "level": f"{size}-digit {sign}",
    }


def warm_start(task, folder, steps=WARM_STEPS):
    """Save a two-layer Llama that has briefly imitated solutions of all levels, though none of the task's own rows."""
    core = Tokenizer(models.WordLevel({letter: place for place, letter in enumerate(digits + "=._")}, unk_token="_"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=".", pad_token="_")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes))
    optimizer, generator = torch.optim.AdamW(model.parameters(), lr=2e-3), random.Random(1)
    reserved = {row["prompt"] for rows in task.split() for row in rows}
    for _ in range(steps):
        rows = [task.draw(level, generator) for level in generator.choices(task.levels, k=WARM_BATCH)]
        texts = [f"{row['prompt']}{row['solution']}." for row in rows if row["prompt"] not in reserved]
        ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
        asked = (ids == tokenizer.convert_tokens_to_ids("=")).cumsum(dim=1).roll(1, dims=1).bool()
        model(ids, labels=ids.where(asked & (ids != tokenizer.pad_token_id), -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


TASKS = {
    "reversal": Task(
        levels=[*LENGTHS],
        draw=reversal,
        reward=exact,
        policy=None,
        rows=(64, 64),
        prompts=8,
        episodes=18_432,
        validations=24,
        lr=1e-4,
        max_new_tokens=12,
    ),
    "arithmetic": Task(
        levels=[*product(OPERATIONS, DIGITS)],
        draw=calculation,
        reward=last_number,
        policy=SMOL,
        rows=(8, 20),
        prompts=4,
        episodes=2_048,
        validations=8,
        lr=1e-5,
        max_new_tokens=20,
    ),
}

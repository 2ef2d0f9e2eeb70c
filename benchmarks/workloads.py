"""What both trainers are asked to do. It imports neither, since each runs in its own process."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.processes import OUTPUT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROWS = 64
SHAPES = yaml.safe_load((Path(__file__).parents[1] / "configs/images.yaml").read_text("utf-8"))["model"]["init_args"]


@dataclass(frozen=True)
class Workload:
    policy: str
    new_tokens: int
    kl_coef: float
    lr: float
    steps: int  # timed, after one of warm-up
    prompts: int = 4
    group_size: int = 8
    processor: dict | None = None  # its settings, if the rows have pictures


WORKLOADS = {
    "reasoning": Workload(SMOL, new_tokens=128, kl_coef=0.04, lr=1e-6, steps=3),
    "long_prompts": Workload(SMOL, new_tokens=32, kl_coef=0.04, lr=1e-6, steps=2),
    "demo": Workload(SMOL, new_tokens=20, kl_coef=0.0, lr=1e-5, steps=9),
    # One epoch and a separate critic on both sides, as TRL's PPO has no shared value head.
    "ppo": Workload("distilbert/distilgpt2", new_tokens=16, kl_coef=0.05, lr=3e-5, steps=9),
    "images": Workload(SHAPES["policy"], 12, kl_coef=0.0, lr=1e-6, steps=3, processor=SHAPES["processor_kwargs"]),
}


def varied(completion_ids, **_):
    """A reward that differs within every group, so that no trainer can skip any."""
    return [zlib.crc32(repr(list(ids)).encode()) / 2**32 for ids in completion_ids]


def reward(name):
    if name != "demo":
        return varied
    from lit_rl.rewards import last_number

    def correct(completions, answer, **_):
        return last_number(completions, [[each] for each in answer])

    return correct


def make_rows(name, data):
    """The workload's rows, in the order that both trainers take them."""
    from lit_rl.data.tasks import arithmetic, review_openings

    if name in ("demo", "ppo"):
        return (arithmetic if name == "demo" else review_openings)("train")[:ROWS]
    if name == "images":
        return _draw_shapes(OUTPUT / "shapes")
    problems = _read_gsm8k(data)
    if name == "reasoning":
        return [_chat(problem["question"]) for problem in problems[:ROWS]]

    from transformers import AutoTokenizer

    # Each prompt has worked examples of its own, so that prompts share no more than the template's opening.
    tokenizer, examples, rows = AutoTokenizer.from_pretrained(SMOL), iter(problems[ROWS:]), []
    for problem in problems[:ROWS]:
        ending = tokenizer.encode(f"\n\nQuestion: {problem['question']}")
        shots = []
        while len(shots) + len(ending) < 510:
            shots += tokenizer.encode("Question: {question}\nAnswer: {answer}\n\n".format(**next(examples)))
        rows.append(_chat(tokenizer.decode(shots[: 510 - len(ending)] + ending)))  # the template adds 30 tokens
    return rows


def _draw_shapes(folder):
    from examples.draw_shapes import draw_rows

    return [row | {"image": str(folder / row["image"])} for row in draw_rows(folder, "train", ROWS)]


def _chat(text):
    return {"prompt": [{"role": "user", "content": text}]}


def _read_gsm8k(path):
    if path:
        return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split="train[:1000]"))

"""What each trainer's process shares: its job, a clock, and its report."""

import json
import re
import resource
import sys
import time
from collections import defaultdict
from functools import wraps
from pathlib import Path
from statistics import fmean, median

import torch
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.workloads import reward

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def hardware():
    """The settings that every job takes from the machine."""
    from lit_rl.backends.hardware import default_precision  # here, to keep lit_rl out of a peer's process

    return {"cuda": DEVICE.type == "cuda", "precision": default_precision(DEVICE.type)}


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def medians(result):
    """Of a job's steps after the first. The update is all of a step that is neither sampling nor scoring."""
    steps = [step | {"update": step["seconds"] - step["sample"] - step.get("score", 0)} for step in result["steps"][1:]]
    return {key: median(step[key] for step in steps) for key in steps[0]}


def peak_gb():
    """The most memory this process has held: on the GPU if there is one, else resident."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    if sys.platform == "linux":  # where getrusage starts from the parent's peak
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


@torch.no_grad()
def held_out_accuracy(model, settings):
    """Of greedy answers, in plain transformers, so that every trainer is judged alike."""
    tokenizer, scores = AutoTokenizer.from_pretrained(settings["policy"], padding_side="left"), []
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    greedy = {"max_new_tokens": settings["new_tokens"], "do_sample": False, "use_cache": True}
    for start in range(0, len(settings["held_out"]), 64):
        rows = settings["held_out"][start : start + 64]
        inputs = tokenizer.apply_chat_template([row["prompt"] for row in rows], **options).to(DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=settings["precision"] == "bf16-mixed"):
            replies = model.generate(**inputs, **greedy)[:, inputs["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
        scores += reward(settings["workload"])(texts, [row["answer"] for row in rows])
    return fmean(scores)


class Job:
    """Reads its settings from the JSON file named on the command line, and writes its results beside it.

    If they have `held_out` rows, the policy answers those `every` so many steps, while the clock stands still.
    """

    def __init__(self):
        self._path = Path(sys.argv[1])
        self.settings = json.loads(self._path.read_text(encoding="utf-8"))
        self._steps, self._current, self._start = [], defaultdict(float), None
        self._opened, self._held_out = time.perf_counter(), []

    def start(self, model=None):
        self._model, self._start = model, now()
        self._evaluate()

    def add(self, name, amount):
        self._current[name] += amount

    def timed(self, name, function):
        """The function, with its time added to `name`, less that of any sampling that it calls."""

        @wraps(function)
        def wrapper(*args, **kwargs):
            start, sampled = now(), self._current["sample"]
            result = function(*args, **kwargs)
            self.add(name, now() - start - (self._current["sample"] - sampled))
            return result

        return wrapper

    def end_step(self):
        """A step runs from the end of the last one, so that loading data and logging count too."""
        end = now()
        self._steps.append({**self._current, "seconds": end - self._start, "peak_gb": peak_gb()})
        self._current, self._start = defaultdict(float), end
        if len(self._steps) == 1:
            self._start_up = end - self._opened
            print(f"Start-up and the step of warm-up took {self._start_up:.0f} s.", flush=True)
        self._evaluate()

    def finish(self, *notes):
        """The notes say how the trainer was set up, where that bears on the figures."""
        result = {"steps": self._steps, "peak_gb": peak_gb(), "start_up": self._start_up, "notes": notes}
        result["held_out"] = self._held_out
        self._path.with_suffix(".result.json").write_text(json.dumps(result), encoding="utf-8")

    def _evaluate(self):
        if "held_out" in self.settings and len(self._steps) % self.settings["every"] == 0:
            point = {"step": len(self._steps), "minutes": (self._start - self._opened) / 60}
            self._held_out.append(point | {"accuracy": held_out_accuracy(self._model, self.settings)})
            paused = now() - self._start
            self._opened, self._start = self._opened + paused, self._start + paused


class TRLRecorder(TrainerCallback):
    def __init__(self, job):
        self.job = job

    def on_train_begin(self, *args, model, **kwargs):
        self.job.start(model)

    def on_step_end(self, *args, **kwargs):
        self.job.end_step()

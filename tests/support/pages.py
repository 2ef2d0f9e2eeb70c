"""Reading the manual's pages, and following one as a reader would, on tiny models.

Python blocks share a namespace, and shell blocks are followed line by line. A block whose fence has a `title` is
written to that file. One under a comment such as `<!-- not run: needs a GPU -->` is passed over.
"""

import re
import runpy
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from lightning import Trainer

from lit_rl.cli import main
from tests.rewards.classifiers import make_classifier
from tests.support import vision
from tests.support.cli import lit_rl
from tests.support.processes import ROOT
from tests.support.tiny import make_tokenizer, save_model

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_sentiment_classifier(folder):
    make_classifier(id2label={0: "NEGATIVE", 1: "POSITIVE"}).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


# Each writes a tiny model into a folder, which then stands in for the hub's model of that name.
MODELS = {
    POLICY: partial(save_model, max_position_embeddings=2048),
    "HuggingFaceTB/SmolLM2-360M-Instruct": partial(save_model, max_position_embeddings=2048, seed=1),
    "HuggingFaceTB/SmolVLM-256M-Instruct": partial(vision.save_model, max_position_embeddings=2048),
    "distilbert/distilgpt2": partial(save_model, family="gpt2"),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": save_sentiment_classifier,
}
STAND_INS = {"s3://": "memory://"}
FENCED = re.compile(r'^(<!-- not run: .+ -->\n)?```(\w+)(?: title="(.+)")?\n((?s:.*?))^```', re.MULTILINE)


class Block(NamedTuple):
    not_run: str
    language: str
    file: str
    text: str


def blocks(page):
    return [Block(*found) for found in FENCED.findall(page.read_text(encoding="utf-8"))]


def cut_fits_short(monkeypatch):
    """End each `fit` at step 2. The list that is returned collects the steps at which they ended."""
    steps, fit = [], Trainer.fit

    def briefly(trainer, *args, **kwargs):
        trainer.fit_loop.epoch_loop.max_steps = 2
        fit(trainer, *args, **kwargs)
        steps.append(trainer.global_step)

    monkeypatch.setattr(Trainer, "fit", briefly)
    return steps


class Reader:
    """Starts in the working directory, which gets the folders of a clone that the pages name."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.home, self.script = monkeypatch, Path.cwd(), ModuleType("__main__")
        self.fits = cut_fits_short(monkeypatch)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setitem(sys.modules, "__main__", self.script)
        for folder in ("configs", "callbacks", "examples"):
            shutil.copytree(ROOT / folder, folder)

    def follow(self, page, languages=("python", "sh")):
        configs = "".join(path.read_text(encoding="utf-8") for path in Path("configs").glob("*.yaml"))
        named = page.read_text(encoding="utf-8") + configs
        self.models = [name for name in MODELS if name in named]
        for name in self.models:
            MODELS[name](self.home / name)
        self.monkeypatch.syspath_prepend(self.home)
        try:
            for block in blocks(page):
                if not block.not_run and (block.file or block.language in languages):
                    self._use(block)
        finally:
            for name, module in list(sys.modules.items()):  # Another page may write a module of the same name.
                if str(vars(module).get("__file__")).startswith(str(self.home)):
                    del sys.modules[name]

    def _use(self, block):
        text = block.text
        for real, stand_in in STAND_INS.items():
            text = text.replace(real, stand_in)
        if block.file:
            Path(block.file).write_text(text, encoding="utf-8")
        elif block.language == "python":
            exec(text, vars(self.script))
        else:
            for line in text.replace("\\\n", " ").splitlines():
                if words := shlex.split(line, comments=True):
                    self._command(words)

    def _command(self, words):
        match words:
            case ["pip", "install", *_]:
                pass
            case ["cd", folder]:
                self.monkeypatch.chdir(folder)
                self.monkeypatch.syspath_prepend(Path.cwd())
                for owner in {Path(name).parts[0] for name in self.models}:
                    Path(owner).symlink_to(self.home / owner)
            case ["export", *variables]:
                for variable in variables:
                    self.monkeypatch.setenv(*variable.split("=", 1))
            case ["python", script, *arguments]:
                self.monkeypatch.setattr(sys, "argv", [script, *arguments])
                runpy.run_path(script, run_name="__main__")
            case ["lit-rl", *arguments] if "--trainer.devices" in arguments:  # Lightning starts the command again.
                lit_rl(*arguments, "--trainer.max_steps", "2", env={"HF_HUB_OFFLINE": "1"})
            case ["lit-rl", *arguments]:
                assert main(arguments) == 0, shlex.join(words)
            case _:
                raise AssertionError(f"The tests can't follow `{shlex.join(words)}`.")

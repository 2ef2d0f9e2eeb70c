"""The LightningDataModule."""

import os
from dataclasses import replace
from functools import partial
from math import ceil, inf
from typing import Any, Literal, get_args

import numpy as np
from lightning import LightningDataModule
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lit_rl.chat import ChatFormat
from lit_rl.data.demonstrations import Demonstrations, ImitatedSamples
from lit_rl.data.history import History, Sides
from lit_rl.data.loader import EvaluationLoader, TrainingLoader
from lit_rl.data.mixture import DataSource, Name, named_sources
from lit_rl.data.needs import DataNeeds, DataReader
from lit_rl.data.order import Draw, FixedOrder, Interleaving, Passes, PromptOrder
from lit_rl.data.pairs import Pairing, Pairs
from lit_rl.data.preferences import PairedSamples, has_implicit_prompts
from lit_rl.data.prompts import Prompts
from lit_rl.data.reading import Data, read_table
from lit_rl.data.recorded import Recordings, Transcripts
from lit_rl.data.samples import PromptOptions, Samples, is_recorded
from lit_rl.data.splits import Split, batch_of
from lit_rl.data.steering import SteeredOrder, Steering
from lit_rl.data.table import Table
from lit_rl.errors import Ignoring, LitRLError, inform, require
from lit_rl.runs.store import model_folder
from lit_rl.trl_names import answering_trl

Stage = Literal["train", "val", "test", "predict"]
Overlong = Literal["error", "drop", "cut_left", "cut_right"]
Sources = str | dict[str, str | DataSource | Data] | Data  # in that order, for jsonargparse
SOURCES: tuple[Stage, ...] = ("train", "val", "test")
FIRST_STAGE: dict[str, Stage] = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class RLDataModule(LightningDataModule):
    """Batches of left-padded `Observation`s from prompts, or of `RecordedBatch`es from recorded episodes.

    For a module with a `Supervised` loss, the rows are demonstrations, which come as `RecordedBatch`es too.

    For a `RewardModel` or a `DPO` loss, each row is a preference pair: `chosen` and `rejected`, as text or messages,
    with any `margin`. They follow the row's prompt, or else each begins with it. `val_split` validates on one pair for
    each prompt that it holds out, and trains on none of that prompt's. A pair with two identical sides is dropped with
    a warning. One with a side over the module's `max_tokens` or the model's positions is refused or dropped, as
    `overlong` says, and never cut.

    Args:
        train: A file (.jsonl, .json, .csv, .tsv, .txt or .parquet, gzipped or not), a data set on the hub or in a
            folder (`name[:config][@split]`), a `datasets.Dataset`, a list of rows, or a built-in task: arithmetic,
            review_openings, review_requests, running_totals or seeds. It may also be a list of files, which are
            joined, or a dict of sources by name, which are mixed. Each of those may be a `DataSource`.
        val: Validation data, in any of those forms. Named sets are logged apart.
        test: Test data, in any of those forms. Prediction uses this, or else `val`, or else `train`.
        batch_size: Prompts in a rollout, over all devices. For recorded episodes, groups, and for pairs, pairs.
        val_batch_size: Prompts in a batch of validation, testing or prediction, over all devices.
        val_split: Without `val`, how many of each source's distinct prompts to hold out: a number, or a share below 1.
        prompt_column: The column that holds the prompt, as text or as a list of messages. Dots reach inside one.
        prompt_template: Makes the prompt from columns instead, as in "Question: {question}".
        system_prompt: A system message for each prompt that has none. It makes text prompts chat prompts.
        as_chat: Make each text prompt a user message, so that it goes through the chat template.
        reference_column: The column or columns with reference answers; dots reach inside one. By default, the first
            there is of references, reference, answer, solution, ground_truth and reward_model.ground_truth.
        max_prompt_tokens: The longest prompt allowed. It is never more than the model leaves room for.
        overlong: What to do with a longer prompt: refuse it, drop it, or cut its start or its end off.
        shuffle: Whether each pass over the training data has its own random order.
        score_weight: The weight of a recorded episode's score. Use 0 if the score merely sums the step rewards.
        chat_template_kwargs: Arguments for the chat template, such as `enable_thinking`.
        tokenizer: A tokenizer or its name, to use the data without a module. By default, the module's.
        image_column: The column or columns with a row's picture or list of pictures. By default, `image` or `images`.
            A picture is a PIL image, a file's bytes, a data URL, a dict with `bytes` or `path`, or a path, which counts
            from the data file's folder or else the working directory. Pictures fill the prompt's `{"type": "image"}`
            parts, or else its `<image>` markers, or else open the first user's message. A part may also hold its own,
            as `image`, `path`, `url` or `image_url`. With such a column, every prompt is a chat. A file may have
            256 MiB and 150 million pixels, but a data URL counts towards its row's 16 MiB. `[]` shows no column.
        fetch_images: Download the pictures that the data gives as web addresses or stores' URLs. One from the web is
            fetched once, and kept in Hugging Face's cache, under `assets/lit_rl`.
    """

    @answering_trl
    def __init__(
        self,
        train: Sources | None = None,
        val: Sources | None = None,
        test: Sources | None = None,
        batch_size: int = 8,
        val_batch_size: int = 64,
        val_split: int | float = 0,
        prompt_column: str = "prompt",
        prompt_template: str | None = None,
        system_prompt: str | None = None,
        as_chat: bool = False,
        reference_column: str | list[str] | None = None,
        max_prompt_tokens: int | None = None,
        overlong: Overlong = "error",
        shuffle: bool = True,
        score_weight: float = 1.0,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        image_column: str | list[str] | None = None,
        fetch_images: bool = False,
    ) -> None:
        super().__init__()
        sizes = {"batch_size": batch_size, "val_batch_size": val_batch_size, "max_prompt_tokens": max_prompt_tokens}
        for name, size in sizes.items():
            require(size is None or size >= 1, f"{name} must be at least 1, not {size}.")
        require(overlong in get_args(Overlong), f"overlong must be one of {get_args(Overlong)}, not {overlong!r}.")
        require(
            0 <= val_split < 1 or (val_split >= 1 and isinstance(val_split, int)),
            f"val_split must be a share below 1 or a whole number of prompts, not {val_split}.",
        )
        require(np.isfinite(score_weight), f"score_weight must be a finite number, not {score_weight}.")
        self._sources = {
            stage: named_sources(given, stage) for stage, given in zip(SOURCES, (train, val, test), strict=True)
        }
        continues = bool((chat_template_kwargs or {}).get("continue_final_message"))
        self._options = PromptOptions(
            prompt_column,
            prompt_template,
            system_prompt,
            as_chat,
            reference_column,
            continues,
            image_column,
            fetch_images,
        )
        require(self._options.fields, "prompt_template names no column, so all prompts would be alike. Add {a_column}.")
        self.batch_size = batch_size
        self.val_batch_size = val_batch_size
        self.val_split = val_split if val is None else 0
        self.max_prompt_tokens = max_prompt_tokens
        self.overlong = overlong
        self.shuffle = shuffle
        self.score_weight = score_weight
        self.chat_template_kwargs = chat_template_kwargs or {}
        self.tokenizer = tokenizer

        self._needs: DataNeeds | None = None  # What was read is kept for as long as these stay the same.
        self._prompts: dict[tuple[Stage, Name], Prompts] = {}
        self._splits: dict[tuple[Stage, Name], Split] = {}
        self._sides: dict[Name, Sides] = {}
        self._history = History()
        self._followed: dict[str, Any] | None = None  # This is the saved state that it goes on from.
        self._loader: TrainingLoader | None = None
        self._filters: list[Ignoring] = []
        self._restored: dict[str, Any] = {"step": 0, "position": 0}

    def setup(self, stage: str | None = None) -> None:
        """Read and check the data that a stage needs, so that mistakes show before any weights load."""
        self._follow_module()
        loaded = self._module.data_state if self._module else None
        starts = stage == "fit" and self.trainer is not None and self.trainer.global_step == 0
        if starts:
            self._loader = None
            self._restored = {"step": 0, "position": 0}  # A checkpoint is restored after this.
        if starts or (loaded is not None and loaded is not self._followed):
            self._take_history(loaded)
        for needed in filter(self.has_data, SOURCES) if stage is None else [FIRST_STAGE[stage]]:
            self.splits(needed)
        if stage == "fit" and self.has_data("val"):
            self.splits("val")
            self._history.check_overlap(self.read_so_far("train"), self.read_so_far("val"))
        elif stage == "fit":
            inform("Training on every row, with no validation. To validate, set the data's val or val_split.")

    def teardown(self, stage: str) -> None:
        while self._filters:
            self._filters.pop().close()

    def on_exception(self, exception: BaseException) -> None:
        RLDataModule.teardown(self, "")

    def has_data(self, stage: Stage) -> bool:
        return bool(self._sources[self._origin(stage)])

    def sources(self, stage: Stage) -> dict[Name, DataSource]:
        """Return a stage's sources by name, each with the rewards that it inherits. An unnamed one is under `None`."""
        found = dict(self._sources[self._origin(stage)])
        for name, source in found.items():
            if source.rewards is None and (trained := self._sources["train"].get(name)):
                found[name] = replace(source, rewards=trained.rewards, reward_weights=trained.reward_weights)
        return found

    def columns(self, stage: Stage, source: Name = None) -> frozenset[str]:
        """Return the columns that reward functions can name in a stage, or in one of its sources."""
        names = [source] if source else self.sources(stage)
        return frozenset(column for name in names for column in self._split(stage, name).prompts.samples.columns)

    @property
    def recorded(self) -> bool:
        """Whether `train` holds recorded episodes."""
        kinds = {self._read("train", name).samples.recorded for name in self._sources["train"]}
        require(len(kinds) < 2, "train mixes recorded episodes with prompts to play. Train on them in separate runs.")
        return True in kinds

    @property
    def dropped(self) -> int:
        """How many prompts have been dropped as overlong."""
        return sum(len(prompts.dropped) for prompts in self._prompts.values())

    @property
    def has_pictures(self) -> bool:
        """Whether any row that has been read shows the policy a picture."""
        return any(prompts.has_pictures for prompts in self._prompts.values())

    def read_so_far(self, stage: Stage) -> dict[Name, Prompts]:
        """Return the sources of `train`, `val` or `test` that have been read, by name. It reads no more."""
        return {name: prompts for (origin, name), prompts in self._prompts.items() if origin == stage}

    def longest_prompt(self) -> int:
        """Estimate the tokens of the longest prompt that has been read and kept, or return 0 if there is none."""
        return max((split.prompts.longest(split.rows) for split in self._splits.values()), default=0)

    def longest_transcript(self) -> int:
        """Count the tokens after the prompt in the longest recorded episode or demonstration that has been read."""
        return max((split.recordings.longest() for split in self._splits.values() if split.recordings), default=0)

    def train_dataloader(self) -> TrainingLoader:
        state = self._loader.state_dict() if self._loader and self._module else self._restored  # It may be a reload.
        splits = self.splits("train")
        read = self.read_so_far("train"), self.read_so_far("val")
        self._history.note_versions(*read, resumed=self._restored["step"] > 0)
        self._history.check_overlap(*read)  # A checkpoint may by now have said what else was trained on.
        seed = self._module.seed if self._module else int(os.environ.get("PL_GLOBAL_SEED", 0))
        overfit = getattr(self.trainer, "overfit_batches", 0)
        shuffle = self.shuffle and not overfit
        passes = [Passes(name, split.rows, split.prompts.fits, seed, shuffle) for name, split in splits.items()]
        rows = Interleaving(passes, [source.weight for source in self._sources["train"].values()])
        batches = ceil(sum(len(split.rows) for split in splits.values()) / self.batch_size)
        repeated = min(batches, overfit if isinstance(overfit, int) else int(overfit * batches))
        order = self.prompt_order(FixedOrder(rows, self.batch_size, repeated * self.batch_size))
        if steering := [each for each in getattr(self.trainer, "callbacks", ()) if isinstance(each, Steering)]:
            order = SteeredOrder(order, steering, splits, self.batch_size, seed)
        trainer = self.trainer if self._module else None  # Another kind of module may not take one step a batch.
        collate = partial(_training_batch, splits, self._history)
        self._loader = TrainingLoader(order, collate, batches, trainer)
        if state["step"]:
            self._loader.load_state_dict(state)
        return self._loader

    def prompt_order(self, fixed: FixedOrder) -> PromptOrder:
        """Return what chooses the training prompts. Override it to wrap or replace the fixed order."""
        return fixed

    def val_dataloader(self) -> Any:
        if self.has_data("val") and (loaders := self._evaluation_loader("val")):
            return loaders
        # Lightning skips validation for an empty loader or a missing one, and warns about either.
        self._filters.append(Ignoring("Total length of `EvaluationLoader` across ranks is zero"))
        return EvaluationLoader(np.arange(0), list, self.val_batch_size)

    def test_dataloader(self) -> Any:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation_loader("predict")

    def state_dict(self) -> dict[str, Any]:
        """Save the loader's state too, since Lightning restores a loader only in the middle of an epoch."""
        place = self._restored if self._loader is None else self._loader.state_dict()
        return place | {"history": self._history.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = {key: value for key, value in state_dict.items() if key != "history"}
        self._take_history(state_dict)
        if self._module:  # It may have taken the checkpoint's lengths, which bound the prompts.
            read = list(self._prompts)
            self._follow_module()
            for origin, name in read:
                self._read(origin, name)
        if self._loader is not None:
            self._loader.load_state_dict(self._restored)

    @property
    def _module(self) -> DataReader | None:
        module = self.trainer and self.trainer.lightning_module
        return module if isinstance(module, DataReader) else None

    def _follow_module(self) -> None:
        """Forget what was read, if the module now needs it read in another way."""
        if (needs := self._current_needs()) != self._needs:
            self._needs = needs
            for cache in (self._prompts, self._splits, self._sides):
                cache.clear()

    def _take_history(self, state: dict[str, Any] | None) -> None:
        self._history = History(state)
        self._followed = state
        self._sides = {}
        if self.val_split:
            self._splits = {}

    def _current_needs(self) -> DataNeeds:
        """Return the module's needs, with this object's own tokenizer and limit laid over them."""
        if isinstance(self.tokenizer, str):
            try:
                self.tokenizer = AutoTokenizer.from_pretrained(
                    model_folder(self.tokenizer, weights=False), trust_remote_code=False, mistral_format=False
                )
            except (OSError, ValueError) as error:
                raise LitRLError(f"The tokenizer {self.tokenizer!r} can't be loaded: {error}") from error
        if self._module is None:
            if self.tokenizer is None:
                raise LitRLError("Without a GRPO or PPO module, RLDataModule needs a tokenizer.")
            return DataNeeds(self.tokenizer, self.max_prompt_tokens)
        needs = self._module.data_needs()
        if self.max_prompt_tokens and self.max_prompt_tokens < (needs.max_prompt_tokens or inf):
            needs = replace(needs, max_prompt_tokens=self.max_prompt_tokens, limit_cause=None)
        return needs if self.tokenizer is None else replace(needs, tokenizer=self.tokenizer)

    def _origin(self, stage: Stage) -> Stage:
        """Return the argument that a stage's rows come from."""
        if stage == "predict":
            return "test" if self.has_data("test") else self._origin("val") if self.has_data("val") else "train"
        return "train" if stage == "val" and self.val_split else stage

    def _read(self, origin: Stage, name: Name) -> Prompts:
        if (origin, name) not in self._prompts:
            source = self._sources[origin][name]
            options = self._options
            for each in filter(None, (self._sources["train"].get(name), source)):
                options = each.options(options)
            needs = self._needs = self._needs or self._current_needs()
            overlong = "error" if self.overlong == "drop" else self.overlong
            chat = ChatFormat(
                needs.tokenizer,
                self.chat_template_kwargs,
                needs.max_prompt_tokens,
                overlong,
                needs.limit_cause,
                needs.processor,
            )
            try:
                samples = _samples(read_table(source.data, origin, options.fields), options, needs, origin == "train")
                prompts = Prompts(samples, chat, self.overlong == "drop", needs.decoder_start_token_id)
            except LitRLError as error:
                if name:
                    error.args = (f"In the source {name!r}: {error}",)
                raise
            self._prompts[origin, name] = prompts
        return self._prompts[origin, name]

    def splits(self, stage: Stage) -> dict[Name, Split]:
        """Read a stage's data, and return the rows that it uses of each source."""
        origin = self._origin(stage)
        require(self._sources[origin], f"There is no {origin} data. Set {origin}{' or val_split' * (origin == 'val')}.")
        return {name: self._split(stage, name) for name in self._sources[origin]}

    def _split(self, stage: Stage, name: Name) -> Split:
        origin = self._origin(stage)
        training = stage == "train"
        if origin == "train" and not self._sides:
            sources = {each: self._read(origin, each) for each in self._sources[origin]}
            self._sides = self._history.split(sources, self.val_split)
        if (stage, name) not in self._splits:
            prompts = self._read(origin, name)
            rows = prompts.rows
            if origin == "train" and self.val_split:
                rows = self._sides[name].train if training else self._sides[name].val
            recordings = self._transcripts(stage, name, prompts)
            rows = prompts.screen(rows, lazily=training)
            rows = recordings.screen(rows) if isinstance(recordings, Pairs) else rows
            self._splits[stage, name] = Split(prompts, rows, recordings)
        return self._splits[stage, name]

    def _transcripts(self, stage: Stage, name: Name, prompts: Prompts) -> Transcripts | Pairs | None:
        """Return the rows as episodes, unless they are to be played."""
        if stage == "train" and self.recorded:
            return Recordings(prompts, self.score_weight)
        imitation = self._needs and self._needs.imitation
        if not imitation or stage == "predict":
            return None
        if stage != "train" and (imitation.plays or self.sources(stage)[name].rewards is not None):
            return None
        if isinstance(imitation, Pairing):
            return Pairs(prompts, imitation, self.overlong == "drop")
        return Demonstrations(prompts) if prompts.samples.imitated else None

    def _evaluation_loader(self, stage: Stage) -> Any:
        """Return one loader, or a dict of them by name."""
        splits = self.splits(stage)
        loaders = {
            name: EvaluationLoader(split.rows, partial(_named_batch, splits, name), self.val_batch_size)
            for name, split in splits.items()
            if len(split.rows)  # A resumed run may have no untrained prompt left to hold out.
        }
        return loaders.get(None, loaders)


def _samples(table: Table, options: PromptOptions, needs: DataNeeds, trained_on: bool) -> Samples:
    imitation = needs.imitation
    if isinstance(imitation, Pairing):
        if trained_on or table.find_column("chosen"):  # Other rows are prompts to play.
            return PairedSamples(table, options, needs.has_environment, imitation.tools)
    elif imitation and not is_recorded(table):
        return ImitatedSamples(table, options, needs.has_environment, imitation.tools)
    elif not needs.has_environment and has_implicit_prompts(table, options):  # The pairs' prompts are to be played.
        return PairedSamples(table, options, False, None)
    return Samples(table, options, needs.has_environment)


def _training_batch(splits: dict[Name, Split], history: History, draws: list[Draw]) -> Any:
    for draw in draws:
        history.add_trained(splits[draw.source].prompts, [draw.row])
    return batch_of(splits, draws)


def _named_batch(splits: dict[Name, Split], name: Name, rows: list[int]) -> Any:
    return batch_of(splits, [Draw(name, row) for row in rows])

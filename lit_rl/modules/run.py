"""A module's parts that last as long as one `fit`, `validate`, `test` or `predict`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning import Trainer
from torch import nn
from transformers import PreTrainedTokenizerBase

from lit_rl import backends
from lit_rl.checkpoints.contents import Contents
from lit_rl.checkpoints.storage import Storage
from lit_rl.data import RecordedBatch, RLDataModule
from lit_rl.data.datamodule import Stage
from lit_rl.data.loader import TrainingLoader
from lit_rl.data.needs import DataReader
from lit_rl.data.rows import keeping_rows, observation_of, rows_of
from lit_rl.errors import inform, require
from lit_rl.integration import averaging
from lit_rl.integration.strategy import replace_methods
from lit_rl.losses import LossTerm
from lit_rl.models.check import describe_path
from lit_rl.models.ends import match_ends
from lit_rl.models.networks import Networks
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.modules import checks, strategies
from lit_rl.modules.evaluator import Evaluator
from lit_rl.modules.learner import Learner
from lit_rl.modules.origins import Origins
from lit_rl.modules.phases import Phases
from lit_rl.modules.planner import Planner
from lit_rl.modules.rates import Rates
from lit_rl.modules.settings import Settings
from lit_rl.modules.sizing import Sizing, largest_picture, most_tokens
from lit_rl.observation import Observation
from lit_rl.ranks import Ranks
from lit_rl.rewards.reward_set import RewardSet
from lit_rl.rollout.collection import Collection
from lit_rl.rollout.rewarding import Rewarder, rewarders_for
from lit_rl.rollout.scheduler import Scheduler
from lit_rl.samplers.protocol import RunInfo

ON_THE_BAR = (
    "train/reward",
    "train/kl",
    "val/reward",
    "test/reward",
    "train/losses/distillation",
    "train/losses/supervised",
    "train/accuracy",
    "val/accuracy",
)
SPLITS: dict[str, list[Stage]] = {
    "fit": ["train", "val"],
    "validate": ["val"],
    "test": ["test"],
    "predict": ["predict"],
}


@dataclass
class SampledPolicy:
    """Gives the policy as a sampler gets it. `cache_bytes` is the sampler's memory, unless the settings name it."""

    networks: Networks
    settings: Settings
    cache_bytes: float
    copy: PolicyCopy | None = None

    def __call__(self) -> PolicyCopy:
        networks = self.networks
        self.copy = self.copy or PolicyCopy(
            networks.blueprint, networks.backend, networks.autocast, networks.policy.tuned, self.cache_bytes
        )
        asked = self.settings.cache_gb  # A callback may have changed it.
        self.copy.cache_bytes = self.cache_bytes if asked is None else asked * 1e9
        return self.copy


class Run:
    """The parts of one run. The methods stand in the order in which a Trainer reaches them.

    Making one checks the run and starts its rewards, before any of the module's weights load.
    """

    networks: Networks
    sampled_policy: SampledPolicy
    scheduler: Scheduler
    learner: Learner
    evaluator: Evaluator

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        origins: Origins,
        tokenizer: PreTrainedTokenizerBase,
        rewards: RewardSet,
        val_metrics: RewardSet,
    ) -> None:
        self._trainer = trainer
        self._settings = settings
        self._origins = origins
        self._tokenizer = tokenizer
        self._fitting = trainer.state.fn == "fit"
        self._postponed: Exception | None = None
        given = getattr(trainer, "datamodule", None)
        self.data = data = given if isinstance(given, RLDataModule) else None
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)

        checks.check_trainer(trainer)
        checks.check_callbacks(trainer, origins)
        checks.check_seeds(settings.seed, self.ranks)
        checks.check_models(origins, settings, tokenizer, trainer)
        checks.check_sight(origins, data)
        if self._fitting:
            checks.check_training_data(data, settings)
            checks.check_routers(origins.policy, settings)
        splits = SPLITS[trainer.state.fn or ""]
        rewarders = rewarders_for(splits, rewards, val_metrics, data, settings.environment is not None)
        checks.check_rewards(rewarders, data, settings)

        Storage(trainer.strategy).install()
        replace_methods(trainer.strategy, process_dataloader=keeping_rows)
        for callback in averaging.averagers(trainer):
            averaging.spare_unchanged_weights(callback)

        if self._fitting and settings.imitates and not (data and data.recorded):
            rewarders["train"] = Rewarder()  # The rewards are for validation.
        self.planner = Planner(settings, trainer, rewarders, origins.episode_tokens)
        self._reward_sets = list(dict.fromkeys(each for split in rewarders.values() for each in split.reward_sets))
        for reward_set in self._reward_sets:
            reward_set.setup(trainer.strategy.root_device, offload=strategies.shards(trainer))
        self.backend = backends.choose(trainer.strategy.root_device, settings.compile)
        self._memory = min(self.ranks.gather(self.backend.memory() or 0))  # The reward models have taken theirs.

    def place(self, networks: Networks, contents: Contents) -> None:
        """Fit the module's networks, which an earlier run may have loaded, to this one's device and precision."""
        trainer, settings, origins = self._trainer, self._settings, self._origins
        require(
            networks.sharded == strategies.shards(trainer),
            "The module's weights were loaded for another strategy, and FSDP2 shards them as they load. "
            "Make a new module for this Trainer.",
        )
        self.networks = networks
        self._contents = contents
        networks.run_on(self.backend, strategies.autocast_dtype(trainer))
        contents.keep_policy()
        if origins.needs_reference and networks.reference is None:
            origins.add_reference(networks)
        match_ends(networks.policy, networks.frozen, origins.copies, self._tokenizer)
        networks.policy.routers = self._fitting and any("router_balance" in term.needs for term in settings.losses)
        if (self.data and self.data.has_pictures) or getattr(settings.sampler, "images", False):
            networks.expect_pictures()
        inform(describe_path(networks.policy, settings.plain))

    def start_sampler(self, poll: list[Callable[[], None]], on_progress: list[Callable[..., None]]) -> None:
        """Divide the memory between updates and sampling, and set the sampler up. It will call the two lists often."""
        trainer, settings, origins, networks = self._trainer, self._settings, self._origins, self.networks
        plan = Sizing(settings, origins, self.data, trainer, self._memory).plan(networks)
        networks.follow(plan)
        self.sampled_policy = SampledPolicy(networks, settings, plan.cache_bytes)
        listeners = partial(_call_each, poll), partial(_call_each, on_progress)
        self.scheduler = Scheduler(settings.sampler, self.sampled_policy, self.ranks, *listeners)
        settings.sampler.setup(
            RunInfo(
                origin=origins.policy,
                model=networks.policy.model,
                device=self.backend.device,
                dtype=strategies.compute_dtype(trainer, networks.policy.model),
                tokenizer=self._tokenizer,
                max_tokens=most_tokens(settings, self.data, origins.positions),
                folder=Path(trainer.default_root_dir),
                ranks=self.ranks,
                poll=partial(_call_each, poll),
                score=lambda episodes, temperature: networks.score_portably(episodes, temperature).logprobs,
                picture_size=largest_picture(self.data),
            )
        )

    def start_learner(
        self, terms: Sequence[LossTerm], groups: Callable[[], list[tuple[Any, float]]], **rules: Any
    ) -> None:
        """Make the `Learner` once the Trainer has its optimizer. `groups` gives weights with their present rates."""
        rates = Rates(self._trainer, self._settings, lambda: [lr for _, lr in groups()])
        self.learner = Learner(
            self._trainer.lightning_module, self.networks, self._settings, rates, self.ranks, **rules
        )
        self.learner.warm_up(terms)

    def start_training(self) -> None:
        """Begin the steps, now that any checkpoint has been restored."""
        self.learner.rates.start()
        self._contents.trained_in = self.networks.policy_dtype

    def batch(self, given: Any, reader: DataReader) -> Observation | RecordedBatch:
        """Tokenise rows from the user's own loader. They are rank 0's, since each rank may shuffle in its own way."""
        require(
            isinstance(given, RecordedBatch) or not (self._settings.imitates and self._trainer.training),
            "Only an RLDataModule reads demonstrations and preference pairs. Give the Trainer one as `datamodule`.",
        )
        if isinstance(given, Observation | RecordedBatch):
            return given
        rows = self.ranks.gather([] if self.ranks.rank else rows_of(given))[0]
        if self._trainer.training:
            checks.check_batch_size(len(rows), self._settings)
        return observation_of(rows, reader.data_needs())

    def log(self, metrics: dict[str, float]) -> None:
        trainer, fitting = self._trainer, self._fitting
        # Every rank has the same values, and "max" leaves them so.
        options: Any = {"logger": not fitting, "sync_dist": not trainer.training, "reduce_fx": "max", "batch_size": 1}
        for name, value in metrics.items():
            trainer.lightning_module.log(name, value, prog_bar=name in ON_THE_BAR, **options)
        for logger in trainer.loggers if fitting and not trainer.sanity_checking else ():
            try:
                logger.log_metrics(metrics, trainer.global_step)  # Lightning would repeat a metric that a step lacks.
                logger.save()
            except Exception as error:
                self._postponed = self._postponed or error

    def raise_postponed(self) -> None:
        """Raise a logger's failure, which has waited for the callbacks so that its step could be saved whole."""
        if self._postponed:
            raise self._postponed

    def observe(self, step: int, collection: Collection) -> dict[str, float]:
        """Tell the order of prompts how a step's episodes went, and return the numbers that it wants logged."""
        loader = self._trainer.train_dataloader
        episodes = collection.episodes + collection.dropped
        return loader.order.observe(step, episodes) if isinstance(loader, TrainingLoader) else {}

    def finish_rollouts_ahead(self) -> None:
        with self.backend.running():
            self.scheduler.prepare_evaluation(self._trainer.global_step, Phases(self.backend, self._trainer))

    def start_evaluation(self, statistics: nn.ModuleDict) -> None:
        self.finish_rollouts_ahead()
        self.evaluator = Evaluator(self.planner, self.scheduler, self.networks, statistics)

    def close(self) -> None:
        for reward_set in self._reward_sets:
            reward_set.close()
        if hasattr(self, "scheduler"):
            self.scheduler.abandon()
            self._settings.sampler.teardown()
            self.networks.close()


def _call_each(listeners: list[Callable[..., None]], *news: int) -> None:
    for listener in listeners:
        listener(*news)

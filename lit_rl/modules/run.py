"""A module's parts that last as long as one `fit`, `validate`, `test` or `predict`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning import Trainer

from lit_rl import backends
from lit_rl.checkpoints.experiment import Experiment
from lit_rl.checkpoints.storage import Storage
from lit_rl.data import RecordedBatch, RLDataModule
from lit_rl.data.datamodule import Stage
from lit_rl.data.loader import TrainingLoader
from lit_rl.data.rows import keeping_rows, observation_of, rows_of
from lit_rl.errors import inform, require
from lit_rl.models.check import describe_path
from lit_rl.models.ends import match_ends
from lit_rl.models.networks import Networks
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.modules import checks, strategies
from lit_rl.modules.evaluator import Evaluator
from lit_rl.modules.learner import Learner
from lit_rl.modules.loading import require_arguments
from lit_rl.modules.planner import Planner
from lit_rl.modules.settings import Settings
from lit_rl.modules.sizing import most_tokens, plan_memory
from lit_rl.observation import Observation
from lit_rl.ranks import Ranks
from lit_rl.rollout.collection import Collection
from lit_rl.rollout.rewarding import Rewarder, rewarders_for
from lit_rl.rollout.scheduler import Scheduler
from lit_rl.samplers.protocol import RunInfo

if TYPE_CHECKING:
    from lit_rl.modules.base import RLModule

ON_THE_BAR = (
    "train/reward",
    "train/kl",
    "val/reward",
    "test/reward",
    "train/losses/distillation",
    "train/losses/supervised",
)
SPLITS: dict[str, list[Stage]] = {
    "fit": ["train", "val"],
    "validate": ["val"],
    "test": ["test"],
    "predict": ["predict"],
}


@dataclass
class SampledPolicy:
    """Returns the policy as a sampler gets it. `cache_bytes` is the sampler's memory, unless the settings name it."""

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
    """Making one checks the run and starts its rewards. The three parts come as the Trainer reaches them."""

    sampled_policy: SampledPolicy
    scheduler: Scheduler
    learner: Learner
    evaluator: Evaluator

    def __init__(self, module: RLModule, trainer: Trainer) -> None:
        settings, models, data = module._settings, module._models, getattr(trainer, "datamodule", None)
        self._module, self._trainer, self._data = module, trainer, data if isinstance(data, RLDataModule) else None
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)
        self._postponed: Exception | None = None
        stage: Any = trainer.state.fn
        require_arguments(module._lacking, stage, models.needs_reference)
        strategies.check_trainer(trainer)
        checks.check_callbacks(trainer)
        checks.check_seeds(settings.seed, self.ranks)
        checks.check_models(models, settings, module.tokenizer, trainer)
        Storage(trainer.strategy).install()
        vars(trainer.strategy)["process_dataloader"] = keeping_rows
        if stage == "fit":
            checks.check_training_data(self._data, settings)
        self._routers = stage == "fit" and checks.check_routers(models.policy, settings)
        rewarders = rewarders_for(SPLITS[stage], module.rewards, module.val_metrics, self._data, module.has_environment)
        checks.check_rewards(rewarders, self._data, settings)
        if stage == "fit" and settings.imitates and not (self._data and self._data.recorded):
            rewarders["train"] = Rewarder()  # The rewards are for validation.
        self.planner = Planner(settings, trainer, rewarders, models.episode_tokens)
        self._reward_sets = list(dict.fromkeys(each for split in rewarders.values() for each in split.reward_sets))
        for rewards in self._reward_sets:
            rewards.setup(trainer.strategy.root_device, offload=strategies.shards(trainer))
        self.backend = backends.choose(trainer.strategy.root_device, settings.compile)
        self._memory = min(self.ranks.gather(self.backend.memory() or 0))  # after reward models, before ours

    def place(self) -> None:
        """Fit the module's networks to this Trainer's device, precision and memory."""
        module, trainer = self._module, self._trainer
        networks, settings, models = module.networks, module._settings, module._models
        require(
            networks.sharded == strategies.shards(trainer),
            "The module's weights were loaded for another strategy, and FSDP2 shards them as they load. "
            "Make a new module for this Trainer.",
        )
        networks.run_on(self.backend, strategies.autocast_dtype(trainer))
        module._contents.keep_policy()
        if trainer.state.fn == "fit":
            module._contents.experiment = Experiment.of(module, self._data)
        if models.needs_reference and networks.reference is None:
            models.add_reference(networks)
        match_ends(networks.policy, networks.frozen, models.copies, module.tokenizer)
        plan = plan_memory(settings, networks, trainer, self._data, models.positions, self._memory)
        networks.follow(plan)
        networks.policy.routers = self._routers
        inform(describe_path(networks.policy, settings.plain))
        self.sampled_policy = SampledPolicy(networks, settings, plan.cache_bytes)
        self.scheduler = Scheduler(settings.sampler, self.sampled_policy, self.ranks, self._poll, self._tell_progress)
        settings.sampler.setup(
            RunInfo(
                origin=models.policy,
                model=networks.policy.model,
                device=self.backend.device,
                dtype=strategies.compute_dtype(trainer, networks.policy.model),
                tokenizer=module.tokenizer,
                max_tokens=most_tokens(settings, self._data, models.positions),
                folder=Path(trainer.default_root_dir),
                ranks=self.ranks,
                poll=self._poll,
                score=lambda episodes, temperature: networks.score_portably(episodes, temperature).logprobs,
            )
        )

    def start_fit(self) -> None:
        self.learner = self._module._build_learner(self.ranks)
        self.learner.warm_up(self._module._terms())

    def observe(self, step: int, collection: Collection) -> None:
        """Tell the order of prompts how a step's episodes went."""
        if isinstance(loader := self._trainer.train_dataloader, TrainingLoader):
            loader.order.observe(step, collection.episodes + collection.dropped)

    def finish_rollouts_ahead(self) -> None:
        with self.backend.running():
            self.scheduler.prepare_evaluation(self._trainer.global_step)

    def start_evaluation(self) -> None:
        self.finish_rollouts_ahead()
        self.evaluator = Evaluator(self.planner, self.scheduler, self._module.networks, self._module.episode_metrics)

    def end_evaluation(self) -> None:
        self._module.last_evaluation = self.evaluator.results()
        self.log(self._module.last_evaluation)

    def batch(self, given: Any) -> Any:
        """Rows from the user's own loader, tokenised. They are rank 0's, since each may shuffle in its own way."""
        settings = self._module._settings
        require(
            isinstance(given, RecordedBatch) or not (settings.imitates and self._trainer.training),
            "Supervised trains on demonstrations, which an RLDataModule reads. Give the Trainer one as `datamodule`.",
        )
        if isinstance(given, Observation | RecordedBatch):
            return given
        rows = self.ranks.gather([] if self.ranks.rank else rows_of(given))[0]
        if self._trainer.training:
            checks.check_batch_size(len(rows), settings)
        return observation_of(rows, self._module, self._module.has_environment)

    def log(self, metrics: dict[str, float]) -> None:
        trainer = self._trainer
        fitting = trainer.state.fn == "fit"
        # Every rank has the same values, and "max" leaves them so.
        options: Any = {"logger": not fitting, "sync_dist": not trainer.training, "reduce_fx": "max", "batch_size": 1}
        for name, value in metrics.items():
            self._module.log(name, value, prog_bar=name in ON_THE_BAR, **options)
        for logger in trainer.loggers if fitting and not trainer.sanity_checking else ():
            try:
                logger.log_metrics(metrics, trainer.global_step)  # Lightning would repeat a metric that this step lacks
                logger.save()
            except Exception as error:
                self._postponed = self._postponed or error

    def raise_postponed(self) -> None:
        """A logger's failure waits until the callbacks have seen its step, so that the step can be saved whole."""
        if self._postponed:
            raise self._postponed

    def close(self) -> None:
        for rewards in self._reward_sets:
            rewards.close()
        if hasattr(self, "scheduler"):
            self.scheduler.abandon()
            self._module._settings.sampler.teardown()
            self._module.networks.close()

    def _poll(self) -> None:
        for listener in self._module.poll:
            listener()

    def _tell_progress(self, tokens: int, finished: int, total: int) -> None:
        for listener in self._module.on_progress:
            listener(tokens, finished, total)

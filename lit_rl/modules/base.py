"""The module that GRPO, PPO and RewardModel share. It composes a scheduler, a learner and an evaluator."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities import AttributeDict
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from lit_rl import backends
from lit_rl.advantages import Advantage
from lit_rl.backends.protocol import Backend
from lit_rl.callbacks import Health, Preemption
from lit_rl.checkpoints import hparams, tensors
from lit_rl.checkpoints.contents import Contents
from lit_rl.checkpoints.experiment import Experiment
from lit_rl.data import RecordedBatch
from lit_rl.data.demonstrations import Imitation
from lit_rl.data.history import saved_state
from lit_rl.data.needs import DataNeeds
from lit_rl.data.pairs import Pairing
from lit_rl.data.rows import observation_of
from lit_rl.envs import Tools
from lit_rl.errors import require, warn
from lit_rl.integration.attaching import Attachable, callbacks_of, trainer_of
from lit_rl.integration.ckpt_path import coming_checkpoint
from lit_rl.keys import Stream
from lit_rl.losses import KL, Entropy, LossTerm, Policy
from lit_rl.models.memory import USUAL_CACHE_BYTES
from lit_rl.models.networks import Networks
from lit_rl.models.publishing import write_processor
from lit_rl.modules import loading, strategies
from lit_rl.modules.checks import check_joining
from lit_rl.modules.credit import assign_credit, score
from lit_rl.modules.lifecycle import join
from lit_rl.modules.origins import Origins
from lit_rl.modules.phases import Phases, explaining_memory
from lit_rl.modules.rates import build_optimizer
from lit_rl.modules.run import Run, SampledPolicy
from lit_rl.modules.settings import Settings
from lit_rl.modules.statistics import EvaluationStatistics, TrainingStatistics
from lit_rl.ranks import Ranks
from lit_rl.rewards.arguments import TrainerState
from lit_rl.rewards.reward_set import RewardSet
from lit_rl.rollout.plan import RolloutPlan
from lit_rl.rollout.rewarding import counted
from lit_rl.rollout.scheduler import Scheduler
from lit_rl.runs import mirror, store
from lit_rl.runs.outcomes import PromptOutcome
from lit_rl.samplers import LocalSampler
from lit_rl.types import Episode, Prompt, Rollout, Sampling, StepReport

T = TypeVar("T")


class Forwarded(Generic[T]):
    """An attribute that is one of the module's settings, so that a callback can change it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type | None = None) -> T:
        return self if module is None else getattr(module.settings, self._name)  # type: ignore[return-value]

    def __set__(self, module: Any, value: T) -> None:
        setattr(module.settings, self._name, value)


class Predictions(list[Episode]):
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Stay in place. Lightning would otherwise look for tensors to move, and refuse a frozen dataclass."""
        return self


class RLModule(Attachable):
    """Plays episodes and learns from them. One training step is one rollout with all its updates.

    Attributes:
        networks: The models, once `configure_model` has loaded them.
        contents: Saves those to checkpoints, and restores them.
        poll: Functions that are called often while sampling. One may raise `RolloutAbandoned`.
        on_progress: Functions that are told the tokens sampled, the episodes finished and the episodes in all.
        collecting: Whether the step has changed nothing yet, so that a run that fails can still be saved.
        last_evaluation: The metrics of the latest validation or test.
        relative_metrics: Those of them whose scores rank completions, and so can't compare two policies.
        last_outcomes: How each of its prompts went.
        lacking: The arguments that `load_from_checkpoint` could not give back, and why.
    """

    networks: Networks
    contents: Contents

    lr = Forwarded[float]()
    kl_coef = Forwarded[float]()
    max_grad_norm = Forwarded[float | None]()
    sampling = Forwarded[Sampling]()
    group_size = Forwarded[int]()
    cache_gb = Forwarded[float | None]()
    seed = Forwarded[int]()

    def __init__(
        self, local_names: Mapping[str, Any], default_advantage: Advantage, values: bool = False, **implied: Any
    ) -> None:
        """Take an algorithm's arguments, as its `locals()`, and any settings that they imply. Nothing loads yet."""
        super().__init__()
        self.automatic_optimization = False
        arguments = {name: value for name, value in local_names.items() if name not in ("self", "__class__")}
        self.settings = settings = Settings(arguments | implied, default_advantage)
        hparams.record(self, arguments | {"seed": settings.seed})
        self.origins = Origins(settings, arguments.get("critic"), values)
        self.origin = self.origins.policy
        self.rewards = RewardSet(settings.rewards, settings.reward_weights)
        self.val_metrics = RewardSet(settings.val_metrics)
        evaluations = {stage: EvaluationStatistics(settings) for stage in ("val", "test")}
        self.episode_metrics = nn.ModuleDict({"fit": TrainingStatistics(settings), **evaluations})
        self.poll: list[Callable[[], None]] = []
        self.on_progress: list[Callable[[int, int, int], None]] = []
        self.collecting = False
        self.last_evaluation: dict[str, float] = {}
        self.relative_metrics: set[str] = set()
        self.last_outcomes: list[PromptOutcome] = []
        self.lacking: dict[str, str] = {}
        self.data_state: dict[str, Any] | None = None
        self._update_rules: dict[str, Any] = {}  # These are options of the `Learner`.
        self._run: Run | None = None
        self._generations = 0

    # Start-up, in the order in which a Trainer reaches it.

    def _attach(self, trainer: Trainer | None) -> None:
        self._run = None
        if trainer is not None:
            check_joining(self, self.settings, trainer)
            join(trainer)

    def configure_callbacks(self) -> list[Callback]:
        given = callbacks_of(self.trainer)
        return [kind() for kind in (Health, Preemption) if not any(isinstance(callback, kind) for callback in given)]

    def data_needs(self) -> DataNeeds:
        """Say how rows must be read for this module."""
        environment, config = self.settings.environment, self.origin.config
        tools = environment.schemas if isinstance(environment, Tools) else None
        plays = bool(self.rewards.terms or self.val_metrics.terms or (environment is not None and not tools))
        imitation = Imitation(tools, plays) if self.settings.imitates else None
        prompt_limit = self.origins.prompt_limit()
        if self.settings.pair_loss:
            classifies = self.settings.classifies  # `Classifier` also keeps to the tokenizer's limit.
            limits = self.settings.limits.max_tokens, self.origins.episode_tokens
            most = min(filter(None, [*limits, classifies and self.tokenizer.model_max_length]), default=None)
            imitation = Pairing(tools, plays, most, classifies)
            prompt_limit = prompt_limit if plays else (None, None)  # No turn needs room.
        return DataNeeds(
            self.tokenizer,
            *prompt_limit,
            decoder_start_token_id=config.decoder_start_token_id if config.is_encoder_decoder else None,
            has_environment=environment is not None,
            processor=self.origin.processor,
            imitation=imitation,
        )

    def open_run(self) -> Run:
        """Return the present run. It is made when first asked for, as any callback's `setup` may want the weights."""
        if self._run is None:
            loading.require_arguments(self.lacking, self.trainer.state.fn or "", self.origins.needs_reference)
            self._run = Run(self.trainer, self.settings, self.origins, self.tokenizer, self.rewards, self.val_metrics)
        return self._run

    def configure_model(self) -> None:
        trainer = trainer_of(self)
        if trainer is None or trainer.state.status != "running":
            self._build_networks(trainer, None)
            return
        run = self.open_run()
        if checkpoint := coming_checkpoint(trainer):
            self.origins.follow(checkpoint, loaded=hasattr(self, "networks"))
        self._build_networks(trainer, run.backend)
        if trainer.state.fn == "fit":
            self.contents.experiment = Experiment.of(self, run.data)
        run.place(self.networks, self.contents)
        run.start_sampler(self.poll, self.on_progress)

    def configure_optimizers(self) -> Optimizer:
        groups = [{"params": weights, "lr": lr} for weights, lr in self._parameter_groups()]
        return build_optimizer(self.settings, groups, scaled=self.trainer.precision == "16-mixed")

    def start_fit(self) -> None:
        self.open_run().start_learner(self._terms(), self._parameter_groups, **self._update_rules)

    # Steps, and the end of a run.

    def training_step(self, batch: Any, batch_idx: int) -> StepReport:
        run, settings, networks = self.open_run(), self.settings, self.networks
        step = self.global_step
        phase = Phases(networks.backend, self.trainer)
        statistics = cast(TrainingStatistics, self.episode_metrics["fit"])
        statistics.reset()
        batch = run.batch(batch, self)  # The loader's order has chosen its prompts.
        terms = [term for term in self._terms(recorded=isinstance(batch, RecordedBatch)) if term.weight]
        # Only the forward passes run in mixed precision, and they see to that themselves.
        with networks.backend.running(), torch.autocast(self.device.type, enabled=False):
            # Play the groups, and reward their episodes.
            self.collecting = True
            plan = run.planner.training(batch)
            collection = run.scheduler.rollout(plan, run.planner.ahead_of(plan), settings.advantage.credit, phase)
            self.collecting = False
            counts = counted(collection.episodes, bool(settings.teaching))
            rollout = Rollout.from_episodes(collection.episodes, self.device, plan.rewarder.weights, counts)
            with phase("score"):
                rollout, reusable = score(rollout, networks, settings, terms, run.learner.split)
                rollout = assign_credit(rollout, settings, statistics.entropy_threshold)
            with phase("update"):
                rollout, learned = self._learn(rollout, reusable, terms, batch_idx)
            statistics.update(rollout, collection)
            statistics.update_staleness(rollout, step)
        metrics = statistics.compute() | learned | {"kl_coef": self.kl_coef} | run.observe(step, collection)
        metrics = {f"train/{name}": float(value) for name, value in metrics.items()}
        metrics |= phase.metrics(collection, run.ranks)
        run.log(metrics)
        return {"rollout": rollout, "metrics": metrics, "dropped": collection.dropped}

    def on_validation_model_eval(self) -> None:
        self.open_run().finish_rollouts_ahead()  # This hook comes before any callback can swap other weights in.
        super().on_validation_model_eval()

    def start_evaluation(self) -> None:
        self.open_run().start_evaluation(self.episode_metrics)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> StepReport:
        return {"rollout": self._evaluate(batch, dataloader_idx), "metrics": {}}

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> list[Episode]:
        return Predictions(self._evaluate(batch, dataloader_idx).episodes)

    def end_evaluation(self) -> None:
        run = self.open_run()
        self.last_evaluation = run.evaluator.results()
        self.relative_metrics = run.evaluator.relative_metrics
        self.last_outcomes = run.evaluator.outcomes()
        run.log(self.last_evaluation)

    def close_run(self) -> None:
        run, self._run = self._run, None
        if run:
            run.close()

    def end_spawned_fit(self, trainer: Trainer) -> None:
        """Take the precision of the ranks that trained the weights, which this process never ran at."""
        self.networks.run_on(self.networks.backend, strategies.autocast_dtype(trainer))
        self.contents.trained_in = self.networks.policy_dtype

    # What users and callbacks call.

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        given = self.settings.tokenizer
        return self.origin.load_tokenizer(given) if isinstance(given, str | Path | None) else given

    @property
    def taught(self) -> bool:
        """Whether a term trains without a reward."""
        return bool(self.settings.teaching)

    @property
    def validates_on_pairs(self) -> bool:
        imitation = self.settings.pair_loss and self.data_needs().imitation
        return isinstance(imitation, Pairing) and not imitation.plays

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling | None = None, **template: Any) -> list[str]:
        """Return the policy's reply to each prompt, which is text or a list of messages. It needs no Trainer.

        Args:
            prompts: Text is continued as it is, and messages go through the chat template.
            sampling: In place of `val_sampling`, and like it completed from the module's. Each call draws afresh.
            template: Arguments for the chat template, such as `enable_thinking`.
        """
        listed = not isinstance(prompts, str) and all(isinstance(prompt, str | list) for prompt in prompts)
        require(listed, "generate takes a list of prompts, each text or a list of messages. Put one in a list.")
        settings = self.settings
        needs = replace(self.data_needs(), has_environment=False)
        batch = observation_of([{"prompt": prompt} for prompt in prompts], needs, **template)
        if (policy := getattr(self._run, "sampled_policy", None)) is None:
            self._load()
            require(not self.networks.sharded, "A sharded policy generates only during a run. Export it first.")
            backend = backends.choose(self.networks.policy.model.device, settings.compile)
            self.networks.run_on(backend, self.networks.autocast)
            policy = SampledPolicy(self.networks, settings, USUAL_CACHE_BYTES)
        self._generations += 1
        key = settings.seed, Stream.GENERATION, self._generations
        sampling = sampling.inheriting(settings.sampling) if sampling else settings.val_sampling
        state = TrainerState(self.global_step, 0, 0)
        plan = RolloutPlan(batch, key, sampling, state=state, positions=self.origins.episode_tokens)
        # It runs on this rank alone, and so with no engine.
        sampler = settings.sampler if isinstance(settings.sampler, LocalSampler) else LocalSampler()
        with self.networks.backend.running():
            episodes = Scheduler(sampler, policy, Ranks()).collect(plan, plan.places).episodes
        self.networks.forget_pictures()
        return [episode.steps[0].action for episode in episodes]

    def save_pretrained(self, folder: str | Path, adapter: bool = False) -> None:
        """Write the policy, its tokenizer and chat template as a Hugging Face folder. Call it on every rank.

        Args:
            folder: Where to write, which may be a URL.
            adapter: Write a LoRA adapter alone. By default it is merged into the weights, and also kept in `adapter/`.
        """
        folder = store.local(folder)
        write = self.global_rank == 0
        self._load()
        self.networks.save_pretrained(folder, self.tokenizer, adapter, write)
        if write:
            write_processor(self.origin.processor_files, folder)
            mirror.publish(folder)

    def refresh_reference(self) -> None:
        """Make the policy as it is now the reference."""
        require(self.networks.reference, "There is no reference to refresh. Set kl_coef above 0.")
        self.networks.reference.refresh()  # type: ignore[union-attr]

    # Saving, loading and copying.

    load_from_checkpoint = classmethod(loading.load_from_checkpoint)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add our part now, for a subclass to see after `super()`. Without that call, `Storage` adds it."""
        self.contents.add_to(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the weights now, for a subclass to see after `super()`. Without that call, `Storage` does."""
        self.contents.restore(checkpoint)
        self.data_state = saved_state(checkpoint)

    @property
    def hparams_initial(self) -> AttributeDict:
        """The arguments that loggers get. A subclass's `save_hyperparameters` may have added objects, or a key."""
        return AttributeDict(hparams.describe(super().hparams_initial))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        require(
            hasattr(self, "networks") or self._run is None,
            "configure_model loads the weights. Call super().configure_model() in yours.",
        )
        with explaining_memory("load"):
            return super().to(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._load()  # After ddp_spawn, the trained weights come back to a module that has none yet.
        tensors.expand(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_generations" in vars(self) and name in vars(self.settings) and not hasattr(self, name):
            warn(f"Setting the module's {name} leaves its argument as it was. To change that, set settings.{name}.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_run": None, "poll": [], "on_progress": []}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the rewards, the environment and the sampler, since a client or a lock in them can't be copied."""
        functions = (term.function for each in (self.rewards, self.val_metrics) for term in each.terms.values())
        memo |= {id(part): part for part in (*functions, self.settings.environment, self.settings.sampler)}
        copy = memo[id(self)] = object.__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy

    def _terms(self, recorded: bool = False) -> list[LossTerm]:
        """Return the terms of the loss, by the settings as they are now."""
        settings = self.settings
        cap = settings.importance_cap_for(strategies.compute_dtype(self.trainer, self.networks.policy.model), recorded)
        return [
            Policy(settings.objective, cap, settings.max_token_ratio, settings.max_sequence_ratio),
            KL(settings.kl_coef * (settings.kl_in == "loss"), settings.kl_estimator),
            Entropy(settings.entropy_coef),
            *settings.losses,
        ]

    def _learn(self, rollout: Rollout, *arguments: Any) -> tuple[Rollout, dict[str, float]]:
        return self.open_run().learner.learn(rollout, *arguments)

    def _parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        return [(trainable(self.networks.policy.model), self.lr)]

    def _evaluate(self, batch: Any, loader: int) -> Rollout:
        run = self.open_run()
        return run.evaluator.evaluate(run.batch(batch, self), loader)

    def _load(self) -> None:
        if not hasattr(self, "networks"):
            self.configure_model()

    def _build_networks(self, trainer: Trainer | None, backend: Backend | None) -> None:
        if not hasattr(self, "networks"):
            with explaining_memory("load"):
                self.networks = self.origins.build(trainer, backend)
            self.contents = Contents(self)
        self.origins.fill_defaults()


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]

"""The module that GRPO and PPO share. It composes a scheduler, a learner, an evaluator and their metrics."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import AttributeDict
from torch import nn
from torch.optim import Optimizer

from lit_rl import backends
from lit_rl.advantages import Advantage
from lit_rl.callbacks import Health, Preemption
from lit_rl.checkpoints import hparams, tensors
from lit_rl.checkpoints.contents import Contents
from lit_rl.data import RecordedBatch
from lit_rl.data.demonstrations import Imitation
from lit_rl.data.history import saved_state
from lit_rl.data.rows import observation_of
from lit_rl.envs import Tools
from lit_rl.errors import require
from lit_rl.integration import internals
from lit_rl.keys import Stream
from lit_rl.losses import KL, Entropy, LossTerm, Policy
from lit_rl.models.memory import USUAL_CACHE_BYTES
from lit_rl.models.networks import Networks
from lit_rl.modules import loading, strategies
from lit_rl.modules.checks import check_joining
from lit_rl.modules.credit import assign_credit, score
from lit_rl.modules.learner import Learner
from lit_rl.modules.lifecycle import join
from lit_rl.modules.origins import Origins
from lit_rl.modules.phases import Phases, explaining_memory
from lit_rl.modules.rates import Rates, build_optimizer
from lit_rl.modules.run import Run, SampledPolicy
from lit_rl.modules.settings import Arguments, Settings
from lit_rl.modules.signature import constructor, forwarded
from lit_rl.modules.statistics import EvaluationStatistics, TrainingStatistics
from lit_rl.paths import local_path
from lit_rl.ranks import Ranks
from lit_rl.rewards import RewardSet, TrainerState
from lit_rl.rollout.plan import RolloutPlan
from lit_rl.rollout.rewarding import counted
from lit_rl.rollout.scheduler import Scheduler
from lit_rl.samplers import LocalSampler
from lit_rl.types import Episode, Prompt, Rollout, Sampling, StepReport


class Predictions(list[Episode]):
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Without this, Lightning looks for tensors to move in each episode, and refuses a frozen dataclass."""
        return self


class RLModule(LightningModule):
    """Plays episodes and learns from them. One training step is one rollout with all its updates."""

    __init__ = constructor(Arguments)
    networks: Networks

    # The settings that are also attributes.
    kl_coef, lr, max_grad_norm, seed = map(forwarded, ("kl_coef", "lr", "max_grad_norm", "seed"))
    sampling, group_size, spare_prompts = map(forwarded, ("sampling", "group_size", "spare_prompts"))
    val_samples, pass_reward = map(forwarded, ("val_samples", "pass_reward"))
    environment, limits, lora, plain = map(forwarded, ("environment", "limits", "lora", "plain"))
    activation_checkpointing, cache_gb = map(forwarded, ("activation_checkpointing", "cache_gb"))

    def _compose(
        self, given: Arguments, advantage: Advantage | None = None, values: bool = False, critic: Any = None
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        settings = self._settings = Settings(given, advantage)
        hparams.record(self, vars(given) | {"seed": settings.seed})
        self._models = Origins(settings, critic, settings.losses, values)
        self.origin = self._models.policy
        self.rewards, self.val_metrics = RewardSet(given.rewards, given.reward_weights), RewardSet(given.val_metrics)
        evaluations = {stage: EvaluationStatistics(settings) for stage in ("val", "test")}
        self.episode_metrics = nn.ModuleDict({"fit": TrainingStatistics(settings), **evaluations})
        self.poll: list[Callable[[], None]] = []  # called often while sampling; one may raise RolloutAbandoned
        self.on_progress: list[Callable[[int, int, int], None]] = []  # told tokens, finished episodes, all episodes
        self.last_evaluation: dict[str, float] = {}
        self.collecting = False  # while true, the step has changed nothing, so a failure can still be saved
        self._lacking: dict[str, str] = {}  # what a checkpoint could not give back, and why
        self._saved_autocast: torch.dtype | None = None  # that checkpoint's precision
        self._data_state: dict[str, Any] | None = None  # and its DataModule's, which says what was trained on
        self._running: Run | None = None
        self._generations = 0

    def training_step(self, batch: Any, batch_idx: int) -> StepReport:
        run, settings, networks = self._run, self._settings, self.networks
        step, batch, phase = self.global_step, run.batch(batch), Phases(networks.backend, self.trainer)
        terms = [term for term in self._terms(recorded=isinstance(batch, RecordedBatch)) if term.weight]
        statistics: Any = self.episode_metrics["fit"]
        statistics.reset()
        # Only the forward passes run in mixed precision, and they see to that themselves.
        with networks.backend.running(), torch.autocast(self.device.type, enabled=False):
            self.collecting = True
            plan = run.planner.training(batch)
            collection = run.scheduler.rollout(plan, run.planner.ahead_of(plan), settings.advantage.credit, phase)
            self.collecting = False
            episodes = collection.episodes
            counts = counted(episodes, bool(settings.teaching))
            rollout = Rollout.from_episodes(episodes, self.device, plan.rewarder.weights, counts)
            with phase("score"):
                rollout, reusable = score(rollout, networks, settings, terms, run.learner.split)
                rollout = assign_credit(rollout, settings, statistics.entropy_threshold)
            with phase("update"):
                rollout, learned = run.learner.learn(rollout, reusable, terms, batch_idx)
            statistics.update(rollout, collection)
            statistics.update_staleness(rollout, step)
        metrics = statistics.compute() | learned | {"kl_coef": self.kl_coef}
        metrics = {f"train/{name}": float(value) for name, value in metrics.items()}
        metrics |= phase.metrics(collection, run.ranks)
        run.log(metrics)
        run.observe(step, collection)
        return {"rollout": rollout, "metrics": metrics}

    def on_validation_model_eval(self) -> None:
        self._run.finish_rollouts_ahead()  # This hook comes before any callback can swap other weights in.
        super().on_validation_model_eval()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> StepReport:
        return {"rollout": self._run.evaluator.evaluate(self._run.batch(batch), dataloader_idx), "metrics": {}}

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> list[Episode]:
        return Predictions(self._run.evaluator.evaluate(self._run.batch(batch), dataloader_idx).episodes)

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling | None = None, **template: Any) -> list[str]:
        """The policy's reply to each prompt, which is text or a list of messages. It needs no Trainer.

        Args:
            prompts: Text is continued as it is, and messages go through the chat template.
            sampling: In place of `val_sampling`, and like it completed from the module's. Each call draws afresh.
            template: Arguments for the chat template, such as `enable_thinking`.
        """
        listed = not isinstance(prompts, str) and all(isinstance(prompt, str | list) for prompt in prompts)
        require(listed, "generate takes a list of prompts, each text or a list of messages. Put one in a list.")
        batch = observation_of([{"prompt": prompt} for prompt in prompts], self, False, **template)
        if (policy := getattr(self._running, "sampled_policy", None)) is None:
            self._load()
            require(not self.networks.sharded, "A sharded policy generates only during a run. Export it first.")
            backend = backends.choose(self.networks.policy.model.device, self._settings.compile)
            self.networks.run_on(backend, self.networks.autocast)
            policy = SampledPolicy(self.networks, self._settings, USUAL_CACHE_BYTES)
        self._generations += 1
        key = self.seed, Stream.GENERATION, self._generations
        sampling = sampling.inheriting(self.sampling) if sampling else self.val_sampling
        state = TrainerState(self.global_step, 0, 0)
        plan = RolloutPlan(batch, key, sampling, state=state, positions=self._models.episode_tokens)
        # It runs on this rank alone, and so with no engine.
        sampler = self._settings.sampler if isinstance(self._settings.sampler, LocalSampler) else LocalSampler()
        with self.networks.backend.running():
            episodes = Scheduler(sampler, policy, Ranks()).collect(plan, plan.places).episodes
        return [episode.steps[0].action for episode in episodes]

    def save_pretrained(self, folder: str | Path, adapter: bool = False) -> None:
        """Write the policy, its tokenizer and chat template as a Hugging Face folder. Call it on every rank.

        Args:
            folder: Where to write.
            adapter: Write a LoRA adapter alone. By default it is merged into the weights, and also kept in `adapter/`.
        """
        folder, write = local_path(folder), self.global_rank == 0
        self._load()
        self.networks.save_pretrained(folder, self.tokenizer, adapter, write)
        for name, contents in self.origin.processor_files.items() if write else ():
            (folder / name).write_bytes(contents)

    load_from_checkpoint = classmethod(loading.load_from_checkpoint)

    def refresh_reference(self) -> None:
        """Make the policy as it is now the reference."""
        require(self.networks.reference, "There is no reference to refresh. Set kl_coef above 0.")
        self.networks.reference.refresh()  # type: ignore[union-attr]

    @cached_property
    def tokenizer(self) -> Any:
        given = self._settings.tokenizer
        return self.origin.load_tokenizer(given) if isinstance(given, str | Path | None) else given

    @property
    def val_sampling(self) -> Sampling:
        return self._settings.val_sampling

    @val_sampling.setter
    def val_sampling(self, given: Sampling) -> None:
        self._settings.val_sampling = given.inheriting(self.sampling)

    @property
    def micro_batch_tokens(self) -> int:
        backend = self.networks.backend if hasattr(self, "networks") else backends.choose(self.device)
        return self._settings.micro_batch_tokens or backend.micro_batch_tokens

    @property
    def has_environment(self) -> bool:
        return self.environment is not None

    @property
    def decoder_start_token_id(self) -> int | None:
        config = self.origin.config
        return config.decoder_start_token_id if config.is_encoder_decoder else None

    @property
    def max_prompt_tokens(self) -> int | None:
        """The longest prompt that leaves room for a whole turn."""
        return self._models.prompt_limit[0]

    @property
    def _taught(self) -> bool:
        """Whether a term trains without a reward."""
        return bool(self._settings.teaching)

    @property
    def _relative_metrics(self) -> set[str]:
        """The names in the last evaluation whose scores rank completions, and so can't compare two policies."""
        return self._run.evaluator.relative_metrics

    @property
    def _imitation(self) -> Imitation | None:
        tools = self.environment.schemas if isinstance(self.environment, Tools) else None
        plays = bool(self.rewards.terms or self.val_metrics.terms or (self.has_environment and not tools))
        return Imitation(tools, plays) if self._settings.imitates else None

    @property
    def _prompt_limit_cause(self) -> str | None:
        return self._models.prompt_limit[1]

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        self._running = None
        if trainer is not None:
            check_joining(self, self._settings, trainer)
            join(trainer)

    def configure_callbacks(self) -> list[Callback]:
        given = self.trainer.callbacks
        return [kind() for kind in (Health, Preemption) if not any(isinstance(callback, kind) for callback in given)]

    def configure_model(self) -> None:
        trainer = internals.trainer_of(self)
        run = self._run if trainer and trainer.state.status == "running" else None
        checkpoint = internals.coming_checkpoint(trainer) if trainer and run else None
        if checkpoint:
            self._models.keep_defaults(checkpoint)
        if not hasattr(self, "networks"):
            autocast = strategies.autocast_dtype(trainer) if trainer else self._saved_autocast
            mesh = strategies.sharding_mesh(trainer) if trainer else None
            if checkpoint:
                self._models.suit(checkpoint)
            with explaining_memory("load"):
                self.networks = self._models.build(run.backend if run else None, autocast, mesh)
            self._contents = Contents(self)
        self._models.fill_defaults()
        if run:
            run.place()

    def configure_optimizers(self) -> Optimizer:
        groups = [{"params": weights, "lr": lr} for weights, lr in self._parameter_groups()]
        return build_optimizer(self._settings, groups, scaled=self.trainer.precision == "16-mixed")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._contents.add_to(checkpoint)  # for a subclass to see after super(). Without it, `Storage` does this

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._contents.restore(checkpoint)  # likewise
        self._data_state = saved_state(checkpoint)

    @property
    def hparams_initial(self) -> Any:
        """What loggers get. A subclass's `save_hyperparameters` may have added objects, or a key."""
        return AttributeDict(hparams.describe(super().hparams_initial))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        require(
            hasattr(self, "networks") or self._running is None,
            "configure_model loads the weights. Call super().configure_model() in yours.",
        )
        with explaining_memory("load"):
            return super().to(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._load()  # after ddp_spawn, the trained weights come back to a module that has none yet
        tensors.expand(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_running": None, "poll": [], "on_progress": []}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Rewards, the environment and the sampler are shared, since a client or a lock in them can't be copied."""
        functions = (term.function for each in (self.rewards, self.val_metrics) for term in each.terms.values())
        memo |= {id(part): part for part in (*functions, self.environment, self._settings.sampler)}
        copy = memo[id(self)] = object.__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy

    def _terms(self, recorded: bool = False) -> list[LossTerm]:
        """The loss, by the settings as they are now."""
        settings = self._settings
        cap = settings.importance_cap_for(strategies.compute_dtype(self.trainer, self.networks.policy.model), recorded)
        return [
            Policy(settings.objective, cap, settings.max_token_ratio, settings.max_sequence_ratio),
            KL(settings.kl_coef * (settings.kl_in == "loss"), settings.kl_estimator),
            Entropy(settings.entropy_coef),
            *settings.losses,
        ]

    def _parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        return [(trainable(self.networks.policy.model), self.lr)]

    def _build_learner(self, ranks: Ranks, **rules: Any) -> Learner:
        rates = Rates(self.trainer, self._settings, lambda: [lr for _, lr in self._parameter_groups()])
        return Learner(self, self.networks, self._settings, rates, ranks, **rules)

    def _load(self) -> None:
        if not hasattr(self, "networks"):
            self.configure_model()

    @property
    def _run(self) -> Run:
        """Made for whichever asks first: our callback's `setup`, or another's that wants the weights."""
        self._running = self._running or Run(self, self.trainer)
        return self._running


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]

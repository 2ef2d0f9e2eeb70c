"""The half of a module that plays episodes: its models and rewards, and validation, testing and prediction."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any, Self

import torch
from lightning import LightningModule
from torch import nn

from lit_rl import backends
from lit_rl.backends.protocol import Backend
from lit_rl.data import RLDataModule
from lit_rl.data.datamodule import Stage
from lit_rl.envs import EnvironmentFactory, EpisodeLimits
from lit_rl.errors import require
from lit_rl.keys import Stream
from lit_rl.models import LoRA
from lit_rl.models.memory import USUAL_CACHE_BYTES, USUAL_PROMPT_TOKENS, Asked, Plan, footprint
from lit_rl.models.networks import Networks
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.source import ModelSource
from lit_rl.modules import strategies
from lit_rl.modules.phases import Phases, explaining_memory
from lit_rl.modules.statistics import Summary
from lit_rl.observation import Observation
from lit_rl.ranks import Ranks
from lit_rl.rewards import Rewards, RewardSet, TrainerState
from lit_rl.rollout.collector import Collection, Collector
from lit_rl.samplers import LocalSampler, Sampler
from lit_rl.types import Episode, Rollout, Sampling, StepReport

SPLITS_OF_A_RUN: dict[str, list[Stage]] = {
    "fit": ["train", "val"],
    "validate": ["val"],
    "test": ["test"],
    "predict": ["predict"],
}


class Predictions(list[Episode]):
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Without this, Lightning looks for tensors to move in each episode, and refuses a frozen dataclass."""
        return self


class Player(LightningModule):
    """A policy that plays episodes and is judged on them. Nothing loads until a Trainer runs it.

    Args:
        policy: The language model: a hub id, a folder, a trained LoRA adapter's folder, or a model object.
        tokenizer: A hub id, a folder or a tokenizer object. By default, the policy's.
        rewards: A reward function, a list of them, or a dict of them by name.
        reward_weights: The rewards' weights, by name or in order. By default, 1 each.
        environment: Makes an environment for each episode. Without one, an episode is a single turn.
        limits: Bounds on an episode's turns and tokens, and on its environment's calls.
        sampling: How training episodes are drawn.
        val_sampling: How validation, test and predict draw. By default like `sampling`, and greedy for one sample.
            One that you give takes nothing from `sampling`, and is greedy only at temperature 0.
        val_samples: Episodes for each prompt in validation, test and predict. More than 1 gives pass@k.
        val_metrics: Functions like `rewards`, which validation and test log but nothing trains on.
        pass_reward: The total reward at which an episode counts as correct for pass@k.
        lora: Train low-rank adapters instead of all the weights.
        activation_checkpointing: Recompute activations in backward, for less memory and more time. By default, only
            where a GPU would not hold a long episode otherwise.
        micro_batch_tokens: The most tokens in one forward pass on a device. It changes speed and memory only.
            By default, what fits a GPU's memory, up to 16,384. It is 1,536 on a CPU, and 4,096 on other devices.
        cache_gb: The memory for keys, values and logits while sampling, on each device. By default, what the models
            leave of a GPU's memory, and 4 elsewhere.
        sampler: What draws the turns. By default, a `LocalSampler`.
        compile: Use the device's fast paths, which are compiled at start-up. Without them, steps run in plain torch.
        plain: Use padded batches and the model's own forward, which is slower and gives the same results.
        trust_remote_code: Let a model on the hub run its own code.
        seed: Keys every random draw. By default, the seed given to `seed_everything`, or 0.
    """

    networks: Networks

    def __init__(
        self,
        policy: str | Path | nn.Module,
        tokenizer: Any = None,
        rewards: Rewards | None = None,
        *,
        reward_weights: dict[str, float] | list[float] | None = None,
        environment: EnvironmentFactory | None = None,
        limits: EpisodeLimits = EpisodeLimits(),
        sampling: Sampling = Sampling(),
        val_sampling: Sampling | None = None,
        val_samples: int = 1,
        val_metrics: Rewards | None = None,
        pass_reward: float = 1.0,
        lora: LoRA | None = None,
        activation_checkpointing: bool | None = None,
        micro_batch_tokens: int | None = None,
        cache_gb: float | None = None,
        sampler: Sampler | None = None,
        compile: bool = True,
        plain: bool = False,
        trust_remote_code: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        for name, given, kind in [
            ("sampling", sampling, Sampling),
            ("val_sampling", val_sampling or sampling, Sampling),
            ("limits", limits, EpisodeLimits),
            ("lora", lora or LoRA(), LoRA),
        ]:
            require(isinstance(given, kind), f"{name} must be a lit_rl.{kind.__name__}(...), not {given!r}.")
        self.source = ModelSource(policy, trust_remote_code)
        self.rewards, self.val_metrics = RewardSet(rewards, reward_weights), RewardSet(val_metrics)
        self.environment, self.limits = environment, limits
        self.sampling = sampling
        self.val_sampling = val_sampling or (replace(sampling, temperature=0.0) if val_samples == 1 else sampling)
        self.val_samples, self.pass_reward = val_samples, pass_reward
        self.lora, self.activation_checkpointing, self.plain = lora, activation_checkpointing, plain
        self._micro_batch_tokens, self.cache_gb = micro_batch_tokens, cache_gb
        self.sampler, self._compile = sampler or LocalSampler(), compile
        self._backend: Backend | None = None  # the present Trainer's
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.poll: list[Callable[[], None]] = []  # called often while sampling; one may raise RolloutAbandoned
        self.on_progress: list[Callable[[int, int, int], None]] = []  # told tokens, finished episodes, all episodes
        self.last_evaluation: dict[str, float] = {}
        self._tokenizer = tokenizer
        require(self.seed >= 0, f"seed must be 0 or more, not {self.seed}.")
        require(micro_batch_tokens is None or micro_batch_tokens >= 1, "micro_batch_tokens must be at least 1.")
        require(cache_gb is None or cache_gb > 0, "cache_gb must be above 0.")
        require(val_samples >= 1, f"val_samples must be at least 1, not {val_samples}.")
        require(
            val_samples == 1 or self.val_sampling.temperature > 0,
            "Greedy samples are all the same. Raise val_sampling.temperature, or set val_samples to 1.",
        )

    @cached_property
    def tokenizer(self) -> Any:
        named = isinstance(self._tokenizer, str | Path | None)
        return self.source.load_tokenizer(self._tokenizer) if named else self._tokenizer

    @property
    def micro_batch_tokens(self) -> int:
        return self._micro_batch_tokens or (self._backend or backends.choose(self.device)).micro_batch_tokens

    @property
    def has_environment(self) -> bool:
        return self.environment is not None

    @property
    def decoder_start_token_id(self) -> int | None:
        config = self.source.config
        return config.decoder_start_token_id if config.is_encoder_decoder else None

    @property
    def max_prompt_tokens(self) -> int | None:
        """The longest prompt that leaves room for a whole turn."""
        positions, turn = self._positions, max(self.sampling.max_new_tokens, self.val_sampling.max_new_tokens)
        require(
            positions is None or turn < positions,
            f"max_new_tokens is {turn}, but the model has only {positions} positions for a prompt and its completion. "
            "Lower max_new_tokens.",
        )
        if positions and not self.source.config.is_encoder_decoder:
            positions -= turn
        return min(filter(None, [positions, self.limits.max_tokens and self.limits.max_tokens - 1]), default=None)

    def save_pretrained(self, folder: str | Path, adapter: bool = False) -> None:
        """Write the policy, its tokenizer and chat template as a Hugging Face folder. Call it on every rank.

        Args:
            folder: Where to write.
            adapter: Write a LoRA adapter alone, instead of merging it into the weights.
        """
        self.configure_model()
        write = self._trainer is None or self.trainer.is_global_zero
        self.networks.save_pretrained(folder, adapter, write)
        if write:
            self.tokenizer.save_pretrained(folder)

    def setup(self, stage: str) -> None:
        strategies.check_trainer(self.trainer)
        strategies.hide_false_alarms()
        seeds = self._ranks.gather(self.seed)
        require(len(set(seeds)) == 1, f"The ranks' seeds are {seeds}, but they share each batch. Give all one seed.")
        require(
            not (self.source.config.is_encoder_decoder and self.has_environment),
            "An encoder-decoder policy plays single turns only. Remove the environment, or use a causal model.",
        )
        data = self._data
        require(
            stage == "predict" or self.rewards.terms or self.has_environment or (data and data.recorded),
            "Nothing gives a reward. Pass `rewards`, or an `environment`, or train on recorded episodes.",
        )
        self._judges = [self.rewards, self.val_metrics]
        if stage == "predict" and data is not None:
            self._judges = [self.rewards.where_possible(data.columns("predict"), self.has_environment), RewardSet(None)]
        for split in SPLITS_OF_A_RUN[stage]:
            if data is not None and data.has_data(split):
                for functions in self._judges[:1] if split == "train" else self._judges:
                    functions.check_columns(data.columns(split), self.has_environment)
        for functions in self._judges:
            functions.setup(self.trainer.strategy.root_device, offload=strategies.shards(self.trainer))
        self._backend = backends.choose(self.trainer.strategy.root_device, self._compile)
        self._memory = min(self._ranks.gather(self._backend.memory() or 0))  # after reward models, before ours
        self._policy_copy: PolicyCopy | None = None

    def configure_model(self) -> None:
        if not hasattr(self, "networks"):
            with explaining_memory("load"):
                self.networks = self._build_networks()
        if self._trainer is not None and self._backend is not None:
            require(
                self.networks.sharded == strategies.shards(self.trainer),
                "The module's weights were loaded for another strategy, and FSDP2 shards them as they load. "
                "Make a new module for this Trainer.",
            )
            self.networks.run_on(self._backend, self._autocast)
            self._plan_memory()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        with explaining_memory("load"):
            return super().to(*args, **kwargs)

    def teardown(self, stage: str) -> None:
        for functions in self._judges:
            functions.close()
        self._policy_copy = None
        self.networks.close()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # the sampler moves only this rank's share

    def on_validation_epoch_start(self) -> None:
        self._summary = Summary()

    def validation_step(self, batch: Observation, batch_idx: int) -> StepReport:
        rollout = Rollout.from_episodes(self._evaluate(batch).episodes, self.device)
        return {"rollout": rollout, "metrics": {}}

    def on_validation_epoch_end(self) -> None:
        prefix = "test" if self.trainer.testing else "val"
        metrics = self._summary.evaluation_metrics(self.val_samples, self.pass_reward)
        self.last_evaluation = {f"{prefix}/{name}": float(value) for name, value in metrics.items()}
        self._log(self.last_evaluation)

    def predict_step(self, batch: Observation, batch_idx: int) -> list[Episode]:
        return Predictions(self._evaluate(batch).episodes)

    on_test_epoch_start = on_predict_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    @property
    def _positions(self) -> int | None:
        return self.source.positions

    @property
    def _data(self) -> RLDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, RLDataModule) else None

    @property
    def _ranks(self) -> Ranks:
        return Ranks(self.trainer.global_rank, self.trainer.world_size)

    @property
    def _autocast(self) -> torch.dtype | None:
        return None if self._trainer is None else strategies.autocast_dtype(self.trainer)

    def _load(self, source: ModelSource) -> Any:
        if self._trainer is not None and strategies.shards(self.trainer):
            return source.load_on_first_rank(self.lora, self._autocast, self._ranks)
        return source.load(self.lora, self._autocast)

    def _build_networks(self, **more: Any) -> Networks:
        policy = self._load(self.source)
        return Networks(
            policy,
            backend=self._backend or backends.choose(policy.device, self._compile),
            plain=self.plain,
            recompute=bool(self.activation_checkpointing),
            autocast=self._autocast,
            mesh=None if self._trainer is None else strategies.sharding_mesh(self.trainer),
            **more,
        )

    @property
    def _asked(self) -> Asked:
        return self.activation_checkpointing, self._micro_batch_tokens, self.cache_gb and self.cache_gb * 1e9

    def _plan_memory(self) -> None:
        """Fill in the settings that the user left to the device's memory, alike on every rank."""
        networks, data = self.networks, self._data
        plan = Plan(bool(self.activation_checkpointing), self.micro_batch_tokens, USUAL_CACHE_BYTES)
        if self._memory:
            needs = footprint(
                networks.policy.model,
                networks.critic and networks.critic.model,
                autocast=networks.autocast,
                reference=networks.reference is not None,
                tuned=networks.packed,
                training=self.trainer.state.fn == "fit",
                ranks=self.trainer.world_size,
                sharded=networks.sharded,
            )
            limit = self.limits.max_tokens or self._positions
            most_cached = self._most_episodes(data) * limit if data and limit else inf
            plan = needs.fill(self._asked, self._memory, self._long_episode(data), most_cached)
        networks.backend.micro_batch_tokens, self._cache_bytes = plan.micro_batch_tokens, plan.cache_bytes
        for network in filter(None, (networks.policy, networks.critic)):
            network.recompute = plan.recompute

    def _long_episode(self, data: RLDataModule | None) -> int:
        """The tokens that memory should allow for."""
        turns, limit = self.limits.max_turns if self.has_environment else 1, self.limits.max_tokens
        usual = ((data and data.max_prompt_tokens) or USUAL_PROMPT_TOKENS) + turns * self.sampling.max_new_tokens
        return min(filter(None, [limit if limit and turns > 1 else usual, limit, self._positions]))

    def _most_episodes(self, data: RLDataModule) -> int:
        """That this rank plays at once."""
        return -(-data.val_batch_size // self.trainer.world_size) * self.val_samples

    def _evaluate(self, batch: Observation) -> Collection:
        # Keyed by a prompt's place in the whole set, so every evaluation draws alike whatever its batch size.
        first = self._summary.prompts
        collector = self._collector(self.val_sampling, self.val_samples, (Stream.EVALUATION, 0), first)
        rewards, measures = self._judges
        with self.networks.backend.running():
            collection = replace(collector, rewards=rewards, measures=measures).collect(batch, range(len(batch)))
        self._summary.add(collection)
        return collection

    def _collector(self, sampling: Sampling, group_size: int, stream: tuple[int, int], first: int = 0) -> Collector:
        def poll() -> None:
            for listener in self.poll:
                listener()

        def on_progress(tokens: int, finished: int, total: int) -> None:
            for listener in self.on_progress:
                listener(tokens, finished, total)

        return Collector(
            open_sampler=self._open_sampler,
            sampling=sampling,
            group_size=group_size,
            key=lambda place: (self.seed, *stream, first + place),
            rewards=self.rewards,
            state=TrainerState(self.global_step, self.trainer.max_steps, self.current_epoch),
            environment=self.environment,
            limits=self.limits,
            positions=None if self.source.config.is_encoder_decoder else self._positions,
            ranks=self._ranks,
            phase=Phases(self.networks.backend),
            poll=poll,
            on_progress=on_progress,
        )

    @contextmanager
    def _open_sampler(self) -> Iterator[Sampler]:
        networks, cache_bytes = self.networks, self._cache_bytes if self.cache_gb is None else self.cache_gb * 1e9
        self._policy_copy = self._policy_copy or PolicyCopy(
            networks.blueprint, networks.backend, networks.autocast, networks.policy.tuned, cache_bytes
        )
        self._policy_copy.cache_bytes = cache_bytes  # a callback may have changed it
        try:
            self.sampler.update_weights(self._policy_copy, self.global_step)
            yield self.sampler
        finally:
            self.sampler.release()

    def _log(self, metrics: dict[str, float]) -> None:
        fitting = self.trainer.state.fn == "fit"
        # Every rank has the same values, and "max" leaves them so.
        self.log_dict(metrics, logger=not fitting, sync_dist=not self.trainer.training, reduce_fx="max", batch_size=1)
        if fitting and not self.trainer.sanity_checking:
            # Directly: Lightning's own x axis is one behind, and it would repeat a metric that this step lacks.
            for logger in self.loggers:
                logger.log_metrics(metrics, step=self.global_step)
                logger.save()

"""Turns a batch and the module's present settings into a plan for the scheduler."""

from dataclasses import dataclass, replace

from lightning import Trainer

from lit_rl.data.datamodule import Stage
from lit_rl.data.loader import TrainingLoader
from lit_rl.errors import LitRLError
from lit_rl.keys import Key, Stream
from lit_rl.modules.rates import last_step
from lit_rl.modules.settings import Settings
from lit_rl.observation import Observation
from lit_rl.rewards.arguments import TrainerState
from lit_rl.rollout.plan import Batch, RolloutPlan
from lit_rl.rollout.rewarding import Rewarder
from lit_rl.types import Sampling


@dataclass
class Planner:
    """Lasts one run."""

    settings: Settings
    trainer: Trainer
    rewarders: dict[Stage, Rewarder]  # those of each split that the run uses, with the evaluated one last
    positions: int | None  # the models' limit on an episode's tokens

    @property
    def evaluating(self) -> Rewarder:
        return [*self.rewarders.values()][-1]

    def training(self, batch: Batch, steps_ahead: int = 0) -> RolloutPlan:
        """Plan a step's rollout. Its random numbers follow from the step's number."""
        settings = self.settings
        settings.check_sampler()  # A callback may have changed the sampling.
        key = settings.seed, Stream.TRAINING, self.trainer.global_step + steps_ahead
        plan = self._plan(batch, key, settings.sampling, settings.group_size, self.rewarders["train"])
        overlaps = settings.max_staleness > 0 and isinstance(batch, Observation)
        return replace(plan, spares=settings.spare_prompts, overlaps=overlaps)

    def ahead_of(self, plan: RolloutPlan) -> list[RolloutPlan]:
        """Plan the later rollouts that `max_staleness` lets this one be played beside."""
        if not plan.overlaps:
            return []
        loader = self.trainer.train_dataloader
        if not isinstance(loader, TrainingLoader) or loader.trainer is None:
            raise LitRLError(
                "max_staleness reads batches ahead, which only an RLDataModule can give back after a resume. Pass one "
                "as `datamodule`, or set max_staleness to 0."
            )
        plans = []
        steps_left = last_step(self.trainer) - self.trainer.global_step - 1
        for steps in range(1, 1 + int(min(self.settings.max_staleness, steps_left))):
            try:
                batch = loader.peek(steps)
            except LitRLError:  # The loader raises it again, once the steps before that one are done.
                break
            plans.append(self.training(batch, steps))
        return plans

    def evaluation(self, batch: Batch, first: int) -> RolloutPlan:
        """Plan a batch that starts at this place in its set. Every evaluation draws the same random numbers."""
        settings = self.settings
        key = settings.seed, Stream.EVALUATION, 0
        plan = self._plan(batch, key, settings.val_sampling, settings.val_samples, self.evaluating)
        return replace(plan, first=first)

    def _plan(self, batch: Batch, key: Key, sampling: Sampling, group_size: int, rewarder: Rewarder) -> RolloutPlan:
        state = TrainerState(self.trainer.global_step, self.trainer.max_steps, self.trainer.current_epoch)
        environment, limits = self.settings.environment, self.settings.limits
        return RolloutPlan(batch, key, sampling, group_size, rewarder, state, environment, limits, self.positions)

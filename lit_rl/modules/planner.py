"""Turns a batch and the module's present settings into a plan for the scheduler."""

from dataclasses import dataclass

from lightning import Trainer

from lit_rl.data import RecordedBatch
from lit_rl.data.datamodule import Stage
from lit_rl.data.loader import TrainingLoader
from lit_rl.errors import LitRLError
from lit_rl.keys import Stream
from lit_rl.modules.rates import last_step
from lit_rl.modules.settings import Settings
from lit_rl.observation import Observation
from lit_rl.rewards.arguments import TrainerState
from lit_rl.rollout.plan import RolloutPlan
from lit_rl.rollout.rewarding import Rewarder


@dataclass
class Planner:
    """Lasts one run.

    Attributes:
        rewarders: Those of each split that the run uses. The last split is the one that is evaluated.
        positions: The models' limit on an episode's tokens.
    """

    settings: Settings
    trainer: Trainer
    rewarders: dict[Stage, Rewarder]
    positions: int | None

    @property
    def evaluating(self) -> Rewarder:
        return [*self.rewarders.values()][-1]

    def training(self, batch: Observation | RecordedBatch, steps_ahead: int = 0) -> RolloutPlan:
        """Plan a step's rollout. Its random numbers follow from the step's number."""
        settings, trainer = self.settings, self.trainer
        settings.check_sampler()  # A callback may have changed the sampling.
        return RolloutPlan(
            batch=batch,
            key=(settings.seed, Stream.TRAINING, trainer.global_step + steps_ahead),
            sampling=settings.sampling,
            group_size=settings.group_size,
            rewarder=self.rewarders["train"],
            state=self._state,
            environment=settings.environment,
            limits=settings.limits,
            positions=self.positions,
            spares=settings.spare_prompts,
            overlaps=settings.max_staleness > 0 and isinstance(batch, Observation),
        )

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

    def evaluation(self, batch: Observation | RecordedBatch, first: int) -> RolloutPlan:
        """Plan a batch that starts at this place in its set. Every evaluation draws the same random numbers."""
        settings = self.settings
        return RolloutPlan(
            batch=batch,
            key=(settings.seed, Stream.EVALUATION, 0),
            sampling=settings.val_sampling,
            group_size=settings.val_samples,
            rewarder=self.evaluating,
            state=self._state,
            environment=settings.environment,
            limits=settings.limits,
            positions=self.positions,
            first=first,
        )

    @property
    def _state(self) -> TrainerState:
        return TrainerState(self.trainer.global_step, self.trainer.max_steps, self.trainer.current_epoch)

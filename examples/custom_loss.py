"""A loss term and a metric of your own. Run `python examples/custom_loss.py [policy]`.

From the shell: lit-rl fit -c configs/grpo.yaml --model.losses+ examples.custom_loss.SelfImitation
"""

import sys
from dataclasses import dataclass

import lightning as L
from torchmetrics import MaxMetric

from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.losses import LossTerm
from lit_rl.rewards import last_number


@dataclass
class SelfImitation(LossTerm):
    """Supervised learning on the policy's own correct episodes, even in a group where all are correct.

    Args:
        weight: Multiplies the term.
        pass_reward: The reward at which an episode is correct.
    """

    weight: float = 0.1
    pass_reward: float = 1.0

    def reaches(self, rollout):
        return rollout.mask & (rollout.scores >= self.pass_reward)[:, None]

    def __call__(self, batch):
        correct = self.reaches(batch.rollout)[batch.rows]
        return -batch.logprobs.where(correct, 0), {"share": correct}


class Longest(MaxMetric):
    def update(self, mask):
        super().update(mask.sum(dim=1).float())


def main(policy="HuggingFaceTB/SmolLM2-135M-Instruct"):
    parts = {"losses": [SelfImitation()], "metrics": {"longest": Longest()}}
    model = GRPO(policy, rewards=last_number, lr=1e-5, sampling=Sampling(max_new_tokens=20), **parts)
    L.Trainer(max_steps=3, enable_checkpointing=False).fit(model, RLDataModule(train="arithmetic", batch_size=2))


if __name__ == "__main__":
    main(*sys.argv[1:2])

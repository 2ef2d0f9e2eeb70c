"""An objective of your own. Run `python examples/custom_objective.py [policy]`.

From the shell: lit-rl fit -c configs/grpo.yaml --model.objective examples.custom_objective.Lenient
"""

import sys
from dataclasses import dataclass

import lightning as L

from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.objectives import Objective
from lit_rl.rewards import last_number


@dataclass
class Lenient(Objective):
    """The plain policy gradient, with failures weighed less than successes.

    Args:
        negative_weight: Multiplies the negative advantages.
    """

    negative_weight: float = 0.5

    def __call__(self, logprobs, old_logprobs, advantages, mask):
        advantages = advantages.where(advantages > 0, self.negative_weight * advantages)
        return -advantages.where(mask, 0) * logprobs.where(mask, 0)


def main(policy="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = GRPO(policy, rewards=last_number, objective=Lenient(), lr=1e-5, sampling=Sampling(max_new_tokens=20))
    L.Trainer(max_steps=3, enable_checkpointing=False).fit(model, RLDataModule(train="arithmetic", batch_size=2))


if __name__ == "__main__":
    main(*sys.argv[1:2])

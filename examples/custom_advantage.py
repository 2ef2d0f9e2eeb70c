"""An advantage estimator of your own. Run `python examples/custom_advantage.py [policy]`.

From the shell: lit-rl fit -c configs/grpo.yaml --model.advantage examples.custom_advantage.GroupRank
"""

import sys

import lightning as L

from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.advantages import Advantage
from lit_rl.rewards import last_number


class GroupRank(Advantage):
    """The share of its group that an episode beats, less the share that beats it. An outlier gains nothing by size."""

    needs_groups = True

    def __call__(self, rollout):
        scores, groups = rollout.scores, rollout.group_ids
        peers = (groups[:, None] == groups) & rollout.scored
        wins = (scores[:, None] - scores).sign().where(peers, 0).sum(dim=1)
        return (wins / peers.sum(dim=1))[:, None].where(rollout.mask, 0)


def main(policy="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = GRPO(policy, rewards=last_number, advantage=GroupRank(), lr=1e-5, sampling=Sampling(max_new_tokens=20))
    L.Trainer(max_steps=3, enable_checkpointing=False).fit(model, RLDataModule(train="arithmetic", batch_size=2))


if __name__ == "__main__":
    main(*sys.argv[1:2])

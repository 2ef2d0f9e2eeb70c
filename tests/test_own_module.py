"""The data, the metrics and the KL controller serve a LightningModule that knows nothing of GRPO or PPO."""

import runpy
from pathlib import Path

import pytest
import torch

from lit_rl import RLDataModule
from lit_rl.callbacks import AdaptiveKLController
from tests.support.runs import make_trainer
from tests.support.tiny import save_model

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_module.py"


def row(prompt, reply, score):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return {"messages": turns, "evaluation_result": {"score": score}}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("score", [0, 1])  # each reply gets its turn, as one may simply be easier to learn
def test_reward_weighted_regression_learns_whatever_the_padding_and_its_kl_is_steered(tmp_path, score):
    policy = save_model(tmp_path, "gpt2")  # its positions are absolute, so a shift shows
    module = runpy.run_path(str(EXAMPLE))["RewardWeightedRegression"](policy, lr=3e-3)
    rows = [
        row(prompt, *reply) for prompt in ("Hi", "A longer prompt") for reply in [("left", score), ("DOWN", 1 - score)]
    ]
    data = RLDataModule(rows, batch_size=2, tokenizer=policy)
    batch = next(iter(data.train_dataloader()))

    def turn_logprobs(batch):
        return (module.score(module.policy, batch.observation)[0] * batch.action_mask[:, 1:]).sum(1).detach()

    before = turn_logprobs(batch)
    assert not batch.observation.attention_mask.all()
    for episode, padded in zip(batch.episodes, before, strict=True):
        alone = RLDataModule(
            [row(episode.prompt[0]["content"], episode.steps[0].action, 0)], batch_size=1, tokenizer=policy
        )
        torch.testing.assert_close(turn_logprobs(next(iter(alone.train_dataloader())))[0], padded)

    trainer = make_trainer(AdaptiveKLController(target_kl=1e-3, horizon=4), max_steps=8)
    trainer.fit(module, data)

    gains, rewarded = turn_logprobs(batch) - before, batch.rewards.sum(1) > 0
    assert gains[rewarded].min() > max(1, gains[~rewarded].max() + 1)
    assert module.kl_coef == pytest.approx(0.1 * 0.8 * 1.2**7)  # below the target at first, and then above
    assert all(trainer.callback_metrics[f"train/{name}"] > 0 for name in ("entropy", "entropy_threshold", "kl"))

"""Build another algorithm from the parts, as your own LightningModule. Run `python examples/own_module.py [policy]`.

Reward-weighted regression imitates each recorded token as much as the reward that followed it, which must not be
negative. Here it trains only where the policy is least sure, and an adaptive penalty keeps it near where it began.
"""

import sys
from copy import deepcopy
from pathlib import Path

import lightning as L
import torch
from transformers import AutoModelForCausalLM

from lit_rl import RLDataModule
from lit_rl.callbacks import AdaptiveKLController
from lit_rl.functional import entropy_from_logits, kl_penalty, masked_mean
from lit_rl.metrics import MaskedEntropy, MaskedKL, QuantileThreshold


class RewardWeightedRegression(L.LightningModule):
    def __init__(self, policy, lr=1e-5, kl_coef=0.1, top_entropy_fraction=0.5):
        super().__init__()
        self.policy = AutoModelForCausalLM.from_pretrained(policy, dtype=torch.float32)
        self.reference = deepcopy(self.policy).requires_grad_(False)
        self.lr, self.kl_coef = lr, kl_coef  # the controller sets kl_coef
        self.entropy = MaskedEntropy()
        self.threshold = QuantileThreshold(1 - top_entropy_fraction)
        self.kl = MaskedKL("mse", per="sequence")  # the policy didn't draw these tokens, so "kl" could be below 0

    def score(self, model, observation):
        """The log-probability and the entropy of each token but the first."""
        ids, attention = observation.input_ids.to(self.device), observation.attention_mask.to(self.device)
        positions = (attention.cumsum(1) - 1).clamp(min=0)  # the padding is on the left, and must not count
        logits = model(ids, attention_mask=attention, position_ids=positions, use_cache=False).logits[:, :-1]
        return logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0], entropy_from_logits(logits.detach())

    def training_step(self, batch):
        mask, rewards = batch.action_mask[:, 1:].to(self.device), batch.rewards[:, 1:].to(self.device)
        logprobs, entropy = self.score(self.policy, batch.observation)
        ref_logprobs, _ = self.score(self.reference, batch.observation)

        returns = rewards.flip(1).cumsum(1).flip(1)  # a turn's reward lies on its last token
        unsure = mask & (entropy >= self.threshold(entropy, mask))
        penalty = masked_mean(kl_penalty(logprobs, ref_logprobs, "mse", mask), mask)
        loss = masked_mean(-returns * logprobs, unsure) + self.kl_coef * penalty

        self.entropy(entropy, mask)
        kl = self.kl(logprobs, ref_logprobs, mask)
        self.log("train/entropy", self.entropy)
        self.log("train/entropy_threshold", self.threshold)
        self.log("train/kl", self.kl, prog_bar=True)
        self.log_dict({"train/loss": loss, "train/kl_coef": self.kl_coef}, prog_bar=True)
        return {"loss": loss, "metrics": {"train/kl": kl.item(), "train/episodes": len(mask)}}  # for the controller

    def configure_optimizers(self):
        return torch.optim.AdamW(self.policy.parameters(), lr=self.lr)


def main(policy="HuggingFaceTB/SmolLM2-135M-Instruct"):
    # The score in these rows is only the sum of the step rewards, so it must not count a second time.
    data = RLDataModule(Path(__file__).with_name("recorded.jsonl"), batch_size=2, score_weight=0, tokenizer=policy)
    controller = AdaptiveKLController(target_kl=6.0, horizon=12)
    trainer = L.Trainer(max_steps=6, devices=1, callbacks=[controller], log_every_n_steps=1, enable_checkpointing=False)
    trainer.fit(RewardWeightedRegression(policy), data)


if __name__ == "__main__":
    main(*sys.argv[1:2])

"""Given the same model, completions and rewards, lit_rl's gradient is that of TRL's GRPOTrainer."""

from dataclasses import replace

import pytest
import torch
from transformers import TrainerCallback

from lit_rl import GRPO, Sampling
from lit_rl.advantages import GroupNormalized
from lit_rl.aggregations import FixedLength, SequenceMean
from lit_rl.modules import base
from lit_rl.objectives import CISPO, GSPO, SAPO, Clipped
from tests.support.naive import assert_same_gradient, gradients
from tests.support.runs import ROWS, TOKENIZER, trace
from tests.support.tiny import save_model

pytestmark = pytest.mark.slow

GROUP, NEW_TOKENS, TEMPERATURE = 4, 8, 0.9
VARIANTS = {  # lit_rl's arguments, and TRL's
    "grpo": ({"aggregation": SequenceMean()}, {"loss_type": "grpo"}),
    "dapo": ({"objective": Clipped(epsilon_high=0.28)}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dr_grpo": (
        {"aggregation": FixedLength(NEW_TOKENS), "advantage": GroupNormalized(scale="none")},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
    ),
    "gspo": (
        {"objective": GSPO(0.05, 0.08), "aggregation": SequenceMean()},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05, "epsilon_high": 0.08},
    ),
    "cispo": ({"objective": CISPO(cap=1.3)}, {"loss_type": "cispo", "epsilon_high": 1.3}),
    "sapo": ({"objective": SAPO(), "aggregation": SequenceMean()}, {"loss_type": "sapo"}),
}


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def trl_gradient(run, folder, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    (rollout,), found = run.rollouts, []

    def replay(prompts, trainer):
        assert prompts == [episode.sample.prompt for episode in rollout.episodes]
        ids = {"prompt_ids": [list(episode.prompt_ids) for episode in rollout.episodes], "logprobs": None}
        return ids | {"completion_ids": [list(episode.action_ids) for episode in rollout.episodes]}

    class WithOldLogprobs(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            old = rollout.old_logprobs.where(rollout.mask, 0)
            return super()._generate_and_score_completions(inputs) | {"old_per_token_logps": old}

    class KeepGradient(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            found.append(gradients(model))

    config = GRPOConfig(
        output_dir=folder,
        max_steps=1,
        num_generations=GROUP,
        per_device_train_batch_size=len(rollout.episodes),  # TRL's entropy threshold is a micro-batch's
        max_completion_length=NEW_TOKENS,
        temperature=TEMPERATURE,
        use_bias_correction_kl=False,
        disable_dropout=True,
        max_grad_norm=0,
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    options = {"processing_class": TOKENIZER, "rollout_func": replay, "callbacks": [KeepGradient()]}
    WithOldLogprobs(run.start[0], reward, config, Dataset.from_list(ROWS), **options).train()
    return found[0]


@pytest.mark.parametrize("fraction", [1.0, 0.4])
@pytest.mark.parametrize("kl_coef", [0.0, 0.3])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_gradient_is_trls(monkeypatch, tmp_path, variant, kl_coef, fraction):
    def with_ratios_off_1(rollout, *args):
        noise = torch.randn(rollout.mask.shape, generator=torch.Generator().manual_seed(0))
        scored, reusable = score(rollout, *args)
        return replace(scored, old_logprobs=rollout.sampler_logprobs + 0.3 * noise), reusable

    score, (ours, theirs) = base.score, VARIANTS[variant]
    monkeypatch.setattr(base, "score", with_ratios_off_1)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    module = GRPO(
        save_model(tmp_path / "reference", tokenizer=TOKENIZER, attention_dropout=0.0),  # where TRL finds it too
        rewards=reward,
        group_size=GROUP,
        sampling=Sampling(NEW_TOKENS, TEMPERATURE),
        kl_coef=kl_coef,
        top_entropy_fraction=fraction,
        seed=0,
        **{"advantage": GroupNormalized(epsilon=1e-4)} | ours,
    )
    run = trace(module, nudge=0.03)

    assert len({len(episode.action_ids) for episode in run.episodes}) > 2
    assert variant == "sapo" or 0 < run.logged("clip_fraction")[0] < 1
    assert not kl_coef or abs(run.logged("kl")[0]) > 0.01
    expected = trl_gradient(run, tmp_path, beta=kl_coef, top_entropy_quantile=fraction, **theirs)
    assert_same_gradient(run.raw_gradients[0], expected, 1e-4)

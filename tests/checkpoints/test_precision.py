"""After mixed precision, the policy is the rounded weights, at whatever precision it is used."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_rl import GRPO
from lit_rl.checkpoints import export
from tests.support.runs import early_letters, fit, make_data, make_module, make_trainer

LAST = "checkpoints/last.ckpt"


def validated(module, ckpt_path=None, **options):
    return make_trainer(**options).validate(module, make_data(validate=True), ckpt_path=ckpt_path, verbose=False)


def weights(module):
    return {name: weight.clone() for name, weight in module.networks.policy.model.state_dict().items()}


def test_at_another_precision_the_policy_is_the_exported_one():
    live = make_module(lr=1e-4)
    fit(live, max_steps=1, precision="bf16-mixed", enable_checkpointing=True, default_root_dir=".")
    trained, same = weights(live), make_module()
    export(LAST, "model")
    exported = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32).state_dict()
    assert not torch.equal(trained["lm_head.weight"], exported["lm_head.weight"])

    validated(same, LAST, precision="bf16-mixed")
    torch.testing.assert_close(weights(same), trained, rtol=0, atol=0)  # from which a run goes on unchanged

    expected = validated(make_module(policy="model", kl_coef=0))[0]["val/entropy"]
    loaded = GRPO.load_from_checkpoint(LAST, rewards=early_letters)
    for module, ckpt_path in [(make_module(), LAST), (loaded, None), (live, None)]:
        assert validated(module, ckpt_path)[0]["val/entropy"] == pytest.approx(expected, abs=1e-7)
        torch.testing.assert_close(weights(module), exported, rtol=0, atol=0)

    fit(resumed := make_module(lr=0.0), max_steps=2, ckpt_path=LAST)
    torch.testing.assert_close(weights(resumed), exported, rtol=0, atol=0)


@pytest.mark.slow
def test_weights_that_mixed_precision_never_trained_are_not_rounded():
    fit(module := make_module(), max_steps=1)
    trained = weights(module)
    validated(module, precision="bf16-mixed")
    validated(module)
    torch.testing.assert_close(weights(module), trained, rtol=0, atol=0)

"""After mixed precision, the policy is the rounded weights, at whatever precision it is used."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_rl import GRPO
from lit_rl.checkpoints import export
from tests.support.runs import LAST, SAVING, early_letters, fit, make_module, validate


def weights(module):
    return {name: weight.clone() for name, weight in module.networks.policy.model.state_dict().items()}


def test_at_another_precision_the_policy_is_the_exported_one():
    live = make_module(lr=1e-4)
    fit(live, max_steps=1, precision="bf16-mixed", **SAVING)
    trained, same = weights(live), make_module()
    export(LAST, "model")
    exported = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32).state_dict()
    assert not torch.equal(trained["lm_head.weight"], exported["lm_head.weight"])

    validate(same, None, LAST, precision="bf16-mixed")
    torch.testing.assert_close(weights(same), trained, rtol=0, atol=0)  # from which a run goes on unchanged

    expected = validate(make_module(policy="model", kl_coef=0))["val/entropy"]
    loaded = GRPO.load_from_checkpoint(LAST, rewards=early_letters)
    for module, ckpt_path in [(make_module(), LAST), (loaded, None), (live, None)]:
        assert validate(module, None, ckpt_path)["val/entropy"] == pytest.approx(expected, abs=1e-7)
        torch.testing.assert_close(weights(module), exported, rtol=0, atol=0)

    fit(resumed := make_module(lr=0.0), max_steps=2, ckpt_path=LAST)
    torch.testing.assert_close(weights(resumed), exported, rtol=0, atol=0)


@pytest.mark.slow
def test_weights_that_mixed_precision_never_trained_are_not_rounded():
    fit(module := make_module(), max_steps=1)
    trained = weights(module)
    validate(module, precision="bf16-mixed")
    validate(module)
    torch.testing.assert_close(weights(module), trained, rtol=0, atol=0)

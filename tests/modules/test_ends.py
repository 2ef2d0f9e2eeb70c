"""A frozen model that ends its text with another token than the policy."""

from copy import deepcopy

import pytest
import torch

from lit_rl import GRPO, Sampling
from lit_rl.losses import Distillation
from tests.support.runs import TOKENIZER, simple_module, trace
from tests.support.sampling import Echo
from tests.support.tiny import make_model

EOS, TURN_END, OTHER = TOKENIZER.convert_tokens_to_ids(["<eos>", "<|im_end|>", "<|im_start|>"])


def exact_gaps(policy, frozen, episode, others):
    """From each model's whole distribution, with all that ends its text as one outcome."""
    ids = torch.tensor([episode.prompt_ids + episode.context_ids])
    ours, theirs = (model(ids).logits[0, len(episode.prompt_ids) - 1 :].softmax(-1) for model in (policy, frozen))
    for place, token in enumerate(episode.context_ids):
        if not episode.action_mask[place]:
            continue
        if token in (EOS, TURN_END):
            yield (ours[place, [EOS, TURN_END]].sum() / theirs[place, [EOS, TURN_END, *others]].sum()).log()
        else:
            yield ours[place, token].log() - (-20 if token in others else theirs[place, token].log())


@pytest.mark.parametrize(
    ("end", "settings"),
    [(TURN_END, {"group_size": 3}), (OTHER, {"group_size": 3, "plain": True, "environment": Echo})],
    ids=["one at which the policy stops too", "one at which it goes on"],
)
def test_the_gap_at_a_stop_is_that_between_the_chances_of_stopping(end, settings):
    teacher, others = make_model("gpt2", TOKENIZER, seed=1, eos_token_id=end), {end} - {TURN_END}
    run = trace(simple_module(losses=[Distillation(teacher)], rewards=None, **settings))
    assert {EOS, TURN_END, OTHER} <= {token for episode in run.episodes for token in episode.action_ids}
    gaps = torch.stack([gap for episode in run.episodes for gap in exact_gaps(run.start[0], teacher, episode, others)])
    assert run.logged("losses/distillation") == [pytest.approx(gaps.mean().item(), abs=1e-4)]


def stopping_with(token):
    """A model that writes this token in about a third of all places, and no other special one."""
    model = make_model("phi", TOKENIZER, eos_token_id=token)
    model.lm_head.weight.data /= 10
    model.lm_head.bias.data[:5] = -12
    model.lm_head.bias.data[token] = 1.6
    return model


@pytest.mark.parametrize("role", ["teacher", "reference"])
def test_a_model_that_differs_only_in_its_end_token_is_at_no_distance(role):
    policy = stopping_with(EOS)
    other = deepcopy(policy)
    other.generation_config.eos_token_id = other.config.eos_token_id = TURN_END
    for weight in other.lm_head.parameters():
        weight.data[[EOS, TURN_END]] = weight.data[[TURN_END, EOS]]
    if role == "teacher":
        settings, name = {"losses": [Distillation(other)]}, "losses/distillation"
    else:
        settings, name = {"reference": other, "kl_coef": 0.1, "rewards": lambda prompts: [0] * len(prompts)}, "kl"
    run = trace(GRPO(policy, tokenizer=TOKENIZER, group_size=2, sampling=Sampling(6), seed=0, **settings))
    assert any(episode.action_ids[-1] == EOS for episode in run.episodes)
    assert run.logged(name) == [pytest.approx(0, abs=1e-4)]


@pytest.mark.slow
def test_a_student_goes_on_stopping():
    terms = [Distillation(stopping_with(OTHER))]
    settings = {"group_size": 8, "sampling": Sampling(12), "lr": 3e-2, "seed": 0}
    run = trace(GRPO(stopping_with(EOS), tokenizer=TOKENIZER, losses=terms, **settings), max_steps=30)
    assert max(run.logged("truncated")[-5:]) < 0.2

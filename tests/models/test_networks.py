"""Which path a model gets, and the critic and the reference beside it."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rl import LitRLWarning
from tests.support.naive import make_networks, naive_scores, naive_values, random_episodes
from tests.support.networks import TUNED, VOCABULARY, build

EPISODES = random_episodes(VOCABULARY, turns=2)


def naive_logprobs(model):
    return torch.cat([naive_scores(model, episode)[0] for episode in EPISODES])


@pytest.mark.parametrize("family", [*TUNED, "lfm2", "t5"])
def test_known_families_get_their_path_without_a_word(family):
    with warnings.catch_warnings():
        warnings.simplefilter("error", LitRLWarning)
        assert make_networks(build(family)).policy.tuned == (family != "t5")


class RoundedProducts(TorchDispatchMode):
    """Errs in each product as TF32 may, by up to 2^-10 of each operand."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            args = [matrix * torch.empty_like(matrix).uniform_(1 - 2**-10, 1 + 2**-10) for matrix in args]
        return function(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
@pytest.mark.parametrize(("precision", "tuned"), [("high", True), ("highest", False)])
def test_tf32s_rounding_is_no_mismatch_where_it_was_asked_for(precision, tuned):
    model = build("llama", initializer_range=0.3)
    torch.manual_seed(0)
    torch.set_float32_matmul_precision(precision)
    try:
        with RoundedProducts():
            assert make_networks(model).policy.tuned == tuned
    finally:
        torch.set_float32_matmul_precision("highest")


def test_plain_can_be_asked_for():
    assert not make_networks(build("llama"), plain=True).policy.tuned


def scales_its_logits(model):
    model.register_forward_hook(lambda _, args, output: setattr(output, "logits", output.logits * 2))


def has_a_head_of_its_own(model):
    class Doubled(nn.Linear):
        def forward(self, hidden):
            return 2 * super().forward(hidden)

    model.lm_head.__class__ = Doubled


def ignores_positions(model):
    def drop(_, args, kwargs):
        return args, {**kwargs, "position_ids": None}

    model.base_model.register_forward_pre_hook(drop, with_kwargs=True)


def refuses_unknown_arguments(model):
    def forward(input_ids, attention_mask=None, position_ids=None, output_hidden_states=None, **others):
        if "layout" in others:
            raise TypeError("unexpected keyword argument")
        known = {"position_ids": position_ids, "output_hidden_states": output_hidden_states}
        return usual(input_ids, attention_mask, **known, **others)

    usual, model.base_model.forward = model.base_model.forward, forward


@pytest.mark.parametrize(
    "oddity", [scales_its_logits, has_a_head_of_its_own, ignores_positions, refuses_unknown_arguments]
)
def test_a_model_that_breaks_a_shortcut_falls_back(oddity):
    model = build("llama")
    oddity(model)
    with pytest.warns(LitRLWarning, match="LlamaForCausalLM runs on the slower plain path"):
        networks = make_networks(model)
    torch.testing.assert_close(networks(EPISODES, 1.0).logprobs, naive_logprobs(model), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 12}),  # wider than a quick probe
        ("gpt_neox", {}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
        ("bloom", {}),  # ALiBi
    ],
)
def test_other_families_score_rightly_on_whichever_path_they_get(family, settings):
    model = build(family, **settings)
    torch.testing.assert_close(make_networks(model)(EPISODES, 1.0).logprobs, naive_logprobs(model), atol=1e-4, rtol=0)


def test_a_separate_critic_gives_the_values():
    policy, critic = build("llama"), build("gpt2", seed=1)
    networks = make_networks(policy, critic, values=True)
    nn.init.normal_(networks.value_head.weight, generator=torch.Generator().manual_seed(0))
    scores = networks(EPISODES, 1.0)
    hidden = torch.cat([naive_scores(critic, episode)[2] for episode in EPISODES])
    torch.testing.assert_close(scores.values, naive_values(networks.value_head, hidden), atol=1e-4, rtol=0)
    scores.values.sum().backward()
    assert all(weight.grad is None for weight in policy.parameters())


def test_the_reference_stays_put_until_it_is_refreshed():
    def referred():
        with networks.reference.scorer(torch.device("cpu"), None) as scorer:
            return scorer(EPISODES, 1.0).logprobs

    model = build("llama")
    networks, start = make_networks(model, reference=True), naive_logprobs(model)
    assert len(list(networks.parameters())) == len(list(model.parameters()))
    model.load_state_dict(build("llama", seed=1).state_dict())
    torch.testing.assert_close(referred(), start)
    networks.reference.refresh()
    torch.testing.assert_close(referred(), naive_logprobs(model))

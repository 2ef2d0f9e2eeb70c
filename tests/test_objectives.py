from itertools import product

import pytest
import torch
from hypothesis import given

from lit_rl.objectives import CISPO, DPPO, GSPO, SAPO, Clipped
from tests.support.naive_learner import naive_dppo
from tests.support.padding import assert_ignores_padding, batches


def surrogate(ratio, advantage, low, high, dual=None):
    loss = -min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
    return min(loss, -dual * advantage) if dual and advantage < 0 else loss


def gated(ratio, advantage):
    tau = 1.0 if advantage > 0 else 1.05
    return -4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantage


# Each objective's formula for one token, from its ratio, its episode's ratio, its advantage and its log-probability.
FORMULAS = [
    (Clipped(), lambda r, s, a, logprob: surrogate(r, a, 0.2, 0.2)),
    (Clipped(0.1, 0.6, dual_clip=2), lambda r, s, a, logprob: surrogate(r, a, 0.1, 0.6, 2)),
    (GSPO(0.2, 0.3), lambda r, s, a, logprob: surrogate(s, a, 0.2, 0.3)),
    (CISPO(cap=1.5), lambda r, s, a, logprob: -min(r.item(), 1.5) * a * logprob),
    (SAPO(), lambda r, s, a, logprob: gated(r, a)),
]
OBJECTIVES = [objective for objective, _ in FORMULAS]


@pytest.mark.parametrize(("objective", "formula"), FORMULAS, ids=map(repr, OBJECTIVES))
def test_losses_and_gradients_match_the_formula(objective, formula):
    logprobs, old, advantages = torch.randn(3, 12, 6, generator=torch.Generator().manual_seed(0)) / 2
    mask = torch.arange(6) < torch.arange(12).unsqueeze(1) % 7
    logprobs.requires_grad_()
    expected = torch.zeros(12, 6)
    for i, t in mask.nonzero():
        log_ratios = (logprobs - old)[i, mask[i]]
        expected[i, t] = formula(log_ratios[t].exp(), log_ratios.mean().exp(), advantages[i, t], logprobs[i, t])

    losses = objective(logprobs, old, advantages, mask)
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logprobs) for x in (losses, expected)))


@pytest.mark.parametrize(
    ("objective", "bounds"),
    [
        (DPPO(), ("tv", 0.15, 0.15, 20)),
        (DPPO(0.05, 0.3, cap=3), ("tv", 0.05, 0.3, 3)),
        (DPPO(divergence="kl"), ("kl", 0.05, 0.05, 20)),
        (DPPO(0.3, 0.01, "kl"), ("kl", 0.3, 0.01, 20)),
    ],
    ids=repr,
)
def test_dppo_matches_a_loop_from_the_rarest_token_to_a_certain_one(objective, bounds):
    chances = [1e-9, 1e-3, 0.02, 0.11, 0.3, 0.52, 0.63, 0.9, 0.999, 1.0]
    new, old, advantages = torch.tensor([[*product(chances, chances, [2.0, -0.5, 0.0])]]).unbind(dim=-1)
    logprobs, mask = new.log().requires_grad_(), torch.ones_like(new, dtype=torch.bool)
    tokens = zip(logprobs[0], old.log()[0].tolist(), advantages[0].tolist(), strict=True)
    expected = torch.stack([naive_dppo(*token, *bounds) for token in tokens])[None]

    losses = objective(logprobs, old.log(), advantages, mask)
    torch.testing.assert_close(losses, expected)
    found, wanted = (torch.autograd.grad(each.sum(), logprobs)[0] for each in (losses, expected))
    torch.testing.assert_close(found, wanted)
    assert torch.equal(objective.clipped(logprobs, old.log(), advantages, mask), (wanted == 0) & (advantages != 0))


def test_dppo_frees_a_rare_token_and_holds_a_likely_one_where_clipping_does_the_opposite():
    moves = torch.tensor([[0.01, 0.8]]).log(), torch.tensor([[1e-4, 0.99]]).log(), torch.tensor([[1.0, -1.0]])
    assert DPPO().clipped(*moves, torch.ones(1, 2)).tolist() == [[False, True]]
    assert Clipped().clipped(*moves, torch.ones(1, 2)).tolist() == [[True, False]]


@pytest.mark.parametrize("objective", [*OBJECTIVES, DPPO(), DPPO(divergence="kl")], ids=repr)
@given(batch=batches())
def test_padding_changes_nothing(objective, batch):
    assert_ignores_padding(objective, batch)
    assert_ignores_padding(objective.clipped, batch)


@pytest.mark.parametrize("objective", [Clipped(), GSPO(), CISPO(), SAPO(), DPPO()], ids=repr)
def test_at_a_ratio_of_1_each_is_the_plain_policy_gradient(objective):
    logprobs = torch.tensor([[-1.0, -2.0], [-0.5, -3.0]], requires_grad=True)
    advantages = torch.tensor([[2.0, 2.0], [-1.0, -1.0]])
    objective(logprobs, logprobs.detach(), advantages, torch.ones(2, 2, dtype=torch.bool)).sum().backward()
    torch.testing.assert_close(logprobs.grad, -advantages)


@pytest.mark.parametrize("objective", [*OBJECTIVES, DPPO(2.0), DPPO(divergence="kl")], ids=repr)
def test_an_enormous_ratio_stays_finite(objective):
    logprobs = torch.zeros(3, 1, requires_grad=True)
    losses = objective(logprobs, logprobs.detach() - 200, torch.tensor([[1.0], [0.0], [-1.0]]), torch.ones(3, 1))
    losses.sum().backward()
    assert losses.isfinite().all()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (Clipped(), [[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]]),
        (Clipped(epsilon_high=0.6, dual_clip=3), [[0, 0, 0, 1], [1, 0, 0, 1], [0, 0, 0, 0]]),
        (GSPO(), [[1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 0, 0]]),
        (CISPO(cap=2), [[0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, 0]]),
        (SAPO(), [[0, 0, 0, 0]] * 3),
    ],
)
def test_which_tokens_count_as_clipped(objective, expected):
    logprobs = torch.tensor([0.5, 1, 1.5, 4]).log().expand(3, 4)
    advantages = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 4)
    assert objective.clipped(logprobs, torch.zeros(3, 4), advantages, torch.ones(3, 4)).tolist() == expected

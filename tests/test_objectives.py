import pytest
import torch
from hypothesis import given

from lit_rl.objectives import CISPO, GSPO, SAPO, Clipped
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


@pytest.mark.parametrize("objective", OBJECTIVES, ids=repr)
@given(batch=batches())
def test_padding_changes_nothing(objective, batch):
    assert_ignores_padding(objective, batch)
    assert_ignores_padding(objective.clipped, batch)


@pytest.mark.parametrize("objective", [Clipped(), GSPO(), CISPO(), SAPO()], ids=repr)
def test_at_a_ratio_of_1_each_is_the_plain_policy_gradient(objective):
    logprobs = torch.tensor([[-1.0, -2.0], [-0.5, -3.0]], requires_grad=True)
    advantages = torch.tensor([[2.0, 2.0], [-1.0, -1.0]])
    objective(logprobs, logprobs.detach(), advantages, torch.ones(2, 2, dtype=torch.bool)).sum().backward()
    torch.testing.assert_close(logprobs.grad, -advantages)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=repr)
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

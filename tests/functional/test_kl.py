import pytest
import torch

from lit_rl import functional as F
from lit_rl.errors import LitRLError
from lit_rl.functional.kl import canonical_kl


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        (["kl", "k1"], [-0.5, 0.5]),
        (["abs"], [0.5, 0.5]),
        (["mse", "k2"], [0.125, 0.125]),
        (["low_var_kl", "k3"], [0.1487212, 0.1065307]),
    ],
)
def test_reference_values(kinds, expected):
    for kind in kinds:
        estimates = F.kl_penalty(torch.tensor([0.5, 1.0]), torch.tensor([1.0, 0.5]), kind)
        assert estimates.tolist() == pytest.approx(expected, abs=1e-6)
        assert canonical_kl(kind) == kinds[0]


def test_a_huge_gap_stays_finite():
    logprobs = torch.tensor([-500.0, 0.0], requires_grad=True)
    estimates = F.kl_penalty(logprobs, torch.tensor([0.0, -500.0]), "k3")
    estimates.sum().backward()
    assert estimates.tolist() == pytest.approx([torch.e**20 - 21, 19])
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("kind", "divergence"),
    [
        ("kl", lambda policy, reference: 0 * policy.sum()),
        ("mse", lambda policy, reference: (policy.exp() * (policy - reference)).sum()),
        ("low_var_kl", lambda policy, reference: (reference.exp() * (reference - policy)).sum()),
    ],
)
def test_what_each_estimator_descends_as_a_loss(kind, divergence):
    logits = torch.tensor([0.3, -1.0, 0.8], requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.tensor([1.0, 0.2, -0.5]).log_softmax(0)
    expected_loss = (policy.exp().detach() * F.kl_penalty(policy, reference, kind)).sum()
    torch.testing.assert_close(
        torch.autograd.grad(expected_loss, logits, retain_graph=True),
        torch.autograd.grad(divergence(policy, reference), logits),
    )


def test_an_unknown_estimator_is_refused_with_the_choices():
    with pytest.raises(LitRLError, match=r"'k4'.*low_var_kl"):
        F.kl_penalty(torch.ones(1), torch.ones(1), "k4")

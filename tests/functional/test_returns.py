from math import nan

import pytest
import torch
from hypothesis import given

from lit_rl import functional as F
from tests.support.padding import batches


def test_gae_without_a_future():
    mask = torch.ones(1, 3)
    advantages, returns = F.gae(torch.tensor([[1.0, 2, 3]]), torch.tensor([[0.5, 1, 1.5]]), mask, gamma=0, lam=0.95)
    assert F.masked_whiten(advantages, mask)[0].tolist() == pytest.approx([-1, 0, 1], abs=1e-6)
    assert returns.tolist() == [[1, 2, 3]]


def test_gae_steps_over_observations():
    rewards = torch.tensor([[0, 0, 0.1, 0.1, 0.1, 0, 0, 0.1, 1, 0, 0]])
    values = torch.tensor([[nan, 50, 4, 5, 6, -50, nan, 7, 9, 0, 0]])
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 0, 1, 1, 0, 0]]).bool()
    advantages, _ = F.gae(rewards, values, mask, gamma=1, lam=0.95)
    assert advantages[mask].tolist() == pytest.approx([-1.5778125, -2.81875, -4.125, -5.5, -8], abs=1e-6)


@given(batches())
def test_gae_is_the_discounted_sum_of_td_errors(batch):
    rewards, values, _ = batch.tensors
    advantages, returns = F.gae(rewards, values, batch.mask, gamma=0.9, lam=0.7)
    for row, mask in enumerate(batch.mask):
        r, v = rewards[row, mask].tolist(), [*values[row, mask].tolist(), 0]
        errors = [r[t] + 0.9 * v[t + 1] - v[t] for t in range(len(r))]
        expected = [sum((0.9 * 0.7) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(r))]
        assert advantages[row, mask].tolist() == pytest.approx(expected, abs=1e-5)
        assert (returns - values)[row, mask].tolist() == pytest.approx(expected, abs=1e-5)

from math import comb, nan

import pytest
import torch

from lit_rl.functional.evaluation import explained_variance, pass_at_k


@pytest.mark.parametrize(
    ("values", "returns", "expected"),
    [
        ([1, 2, 3], [1, 2, 3], 1),
        ([5, 5, 5], [1, 2, 3], 0),
        ([3, 2, 1], [1, 2, 3], -3),
        ([1, 2, 3], [0.7, 0.7, 0.7], 0),
    ],
)
def test_explained_variance(values, returns, expected):
    assert explained_variance(torch.tensor(values), torch.tensor(returns), torch.ones(3)).item() == expected


@pytest.mark.parametrize("k", [1, 2, 8, 500])
def test_pass_at_k_matches_the_binomial_formula(k):
    problems = [(1, 0), (1, 1), (8, 0), (8, 1), (8, 7), (8, 8), (1000, 3)]
    expected = [1 - comb(n - correct, k) / comb(n, k) if n >= k else nan for n, correct in problems]
    assert pass_at_k(*torch.tensor(problems).T, k).tolist() == pytest.approx(expected, abs=1e-5, nan_ok=True)

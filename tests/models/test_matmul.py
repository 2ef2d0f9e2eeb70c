"""Winograd's product against torch in fp64. Only Zen 3 chooses it, but any processor with AVX2 can run it."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from lit_rl.models import kernels, matmul
from lit_rl.models.matmul import add_product_, product, winograd_
from tests.models.naive import random_episodes
from tests.models.test_network import VOCABULARY, assert_matches_naive, build

CAN_RUN = kernels.can_build() and all(map(torch.cpu.get_capabilities().get, ["avx2", "fma3"]))
pytestmark = pytest.mark.skipif(not CAN_RUN, reason="needs Linux, g++ and AVX2")


@pytest.fixture
def calls(monkeypatch):
    """Makes this a Zen 3, and gains an entry for each product that goes to the kernel."""
    found = []
    monkeypatch.setattr(matmul, "_is_zen_3", lambda: True)
    monkeypatch.setattr(matmul, "winograd_", lambda *args, **kwargs: found.append(1) or winograd_(*args, **kwargs))
    return found


def multiply(left, right):
    return winograd_(torch.full((len(left), right.shape[1]), torch.nan), left, right, add=False)


def among_nans(rows, columns, transposed):
    if transposed:
        return among_nans(columns, rows, False).T
    return torch.full((rows + 2, columns + 5), torch.nan)[1:-1, 2:-3].normal_()


def assert_near(actual, left, right):
    """Within a few roundings of the product of a row's length and a column's."""
    left, right = left.double(), right.double()
    assert ((actual - left @ right).abs() <= 2e-6 * left.norm(dim=1)[:, None] * right.norm(dim=0)).all()


@given(st.tuples(st.integers(1, 40), st.integers(1, 40), st.integers(1, 90)), *[st.booleans()] * 3)
@example((341, 577, 150), False, True, False)
@example((170, 288, 64), True, False, True)
@example((5, 9, 4097), False, True, True)
@example((169, 865, 17), True, True, True)
def test_any_shape_and_layout(shape, transpose_left, transpose_right, add):
    torch.manual_seed(0)
    rows, terms, columns = shape
    left, right = among_nans(rows, terms, transpose_left), among_nans(terms, columns, transpose_right)
    padded = torch.full((rows + 4, columns + 16), 2.0**-20)
    assert_near(winograd_(padded[:rows, :columns], left, right, add).double() - add * 2.0**-20, left, right)
    assert (padded[rows:] == 2.0**-20).all()
    assert (padded[:, columns:] == 2.0**-20).all()


def test_each_row_and_column_is_precise_at_its_own_scale():
    torch.manual_seed(0)
    left, right = torch.randn(30, 300), torch.randn(300, 30)
    left[::2, 8:10] *= 1000  # as language models have a few huge features
    left, right = left * torch.logspace(-25, 22, 30)[:, None], right * torch.logspace(8, -8, 30)
    left[3], right[:, 7] = 0, 0
    assert_near(multiply(left, right), left, right)


def test_it_rounds_about_as_much_as_torch():
    torch.manual_seed(0)
    left, right = torch.randn(64, 1500), torch.randn(1500, 64)
    exact = left.double() @ right.double()
    assert (multiply(left, right) - exact).norm() < 4e-7 * exact.norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_row_or_column(bad):
    left, right, spoilt = torch.ones(9, 20), torch.ones(20, 20), torch.zeros(9, 20, dtype=torch.bool)
    left[2, 5] = right[6, 17] = bad
    spoilt[2] = spoilt[:, 17] = True
    assert torch.equal(~multiply(left, right).isfinite(), spoilt)


def test_neither_the_threads_nor_the_other_rows_change_a_bit():
    torch.manual_seed(0)
    left, right, usual = torch.randn(400, 600), torch.randn(600, 500), torch.get_num_threads()
    expected = multiply(left, right)
    try:
        for threads, first in [(2, 0), (5, 3), (7, 391)]:
            torch.set_num_threads(threads)
            assert torch.equal(multiply(left[first:], right), expected[first:])
    finally:
        torch.set_num_threads(usual)


def test_it_is_chosen_only_for_large_fp32_matrices_without_gaps(calls):
    torch.manual_seed(0)
    left, right = torch.randn(100 * torch.get_num_threads(), 200), torch.randn(200, 100)
    for a, b in [(left[:50], right), (left.bfloat16(), right.bfloat16()), (left[:, ::2], right[:100])]:
        torch.testing.assert_close(product(a, b), a @ b)
    assert_near(add_product_(torch.zeros(100, len(left)).T, left, right), left, right)
    assert not calls
    assert_near(add_product_(product(left, right), left, right), 2 * left, right)
    assert len(calls) == 2


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi"])
def test_a_network_has_its_scores_and_gradients_by_it(monkeypatch, calls, family):
    monkeypatch.setattr(matmul, "LEAST_SIDE", 1)
    assert_matches_naive(build(family), random_episodes(VOCABULARY, 2), [True], 0.7)
    assert calls

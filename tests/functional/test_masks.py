import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_rl import functional as F
from lit_rl.errors import LitRLError
from tests.support.padding import batches


@given(
    batches(), st.floats(0, 1), st.sampled_from([torch.float32, torch.bfloat16]), st.sampled_from([bool, int, float])
)
def test_statistics_match_numpy(batch, q, dtype, mask_dtype):
    values, mask = batch.tensors[0].to(dtype), batch.mask.to(mask_dtype)
    selected = values[batch.mask].double().numpy()
    if len(selected) > 1:
        whitened = (selected - selected.mean()) / np.sqrt(selected.var(ddof=1) + 1e-8)
        assert F.masked_mean(values, mask).item() == pytest.approx(selected.mean(), abs=1e-6)
        assert F.masked_quantile(values, mask, q).item() == pytest.approx(np.quantile(selected, q), abs=1e-6)
        assert F.masked_whiten(values, mask)[batch.mask].numpy() == pytest.approx(whitened, abs=1e-5)


def test_an_empty_mask():
    values, mask = torch.ones(2, 3), torch.zeros(2, 3)
    assert F.masked_mean(values, mask) == 0
    assert not F.masked_whiten(values, mask).any()
    assert F.masked_quantile(values, mask, 0.5).isnan()


@pytest.mark.parametrize("count", [1, 7])
def test_equal_values_whiten_to_exactly_zero(count):
    assert not F.masked_whiten(torch.full((count,), 0.7), torch.ones(count)).any()


@pytest.mark.slow
def test_the_quantile_is_exact_past_the_limit_of_torch_quantile():
    values = torch.zeros(2**24 + 4)
    values[:2] = torch.tensor([2.0, 1.0])
    q = 1 - 0.5 / (len(values) - 1)  # halfway between the two greatest
    assert F.masked_quantile(values, torch.ones_like(values, dtype=torch.bool), q).item() == pytest.approx(1.5)


def test_bad_arguments_are_refused():
    with pytest.raises(LitRLError, match=r"mask has shape \(2,\)"):
        F.masked_mean(torch.ones(2, 3), torch.ones(2))
    with pytest.raises(LitRLError, match="q must be"):
        F.masked_quantile(torch.ones(2), torch.ones(2), 80)

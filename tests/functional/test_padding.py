import pytest
from hypothesis import given

from lit_rl import functional as F
from lit_rl.functional.evaluation import explained_variance
from lit_rl.functional.losses import value_loss
from tests.support.padding import assert_ignores_padding, batches

FUNCTIONS = {
    "mean": lambda x, y, z, mask: F.masked_mean(x, mask),
    "whiten": lambda x, y, z, mask: F.masked_whiten(x, mask),
    "quantile": lambda x, y, z, mask: F.masked_quantile(x, mask, 0.3),
    "top entropy": lambda x, y, z, mask: F.top_entropy_mask(x, mask, 0.3),
    "kl": lambda x, y, z, mask: F.kl_penalty(x, y, "kl", mask),
    "abs": lambda x, y, z, mask: F.kl_penalty(x, y, "abs", mask),
    "mse": lambda x, y, z, mask: F.kl_penalty(x, y, "mse", mask),
    "low_var_kl": lambda x, y, z, mask: F.kl_penalty(x, y, "low_var_kl", mask),
    "gae advantages": lambda x, y, z, mask: F.gae(x, y, mask, gamma=0.9, lam=0.8)[0],
    "gae returns": lambda x, y, z, mask: F.gae(x, y, mask, gamma=0.9, lam=0.8)[1],
    "value loss": lambda x, y, z, mask: value_loss(x, y, z, 0.2, mask),
    "explained variance": lambda x, y, z, mask: explained_variance(x, y, mask),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@given(batch=batches())
def test_padding_changes_neither_value_nor_gradient(name, batch):
    assert_ignores_padding(FUNCTIONS[name], batch)

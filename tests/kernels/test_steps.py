"""Whole steps on the kernels that Inductor generates, run by Triton's interpreter, against the portable back end."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from lit_rl import GRPO, PPO, Sampling
from lit_rl.backends import cuda
from lit_rl.backends.cuda import Cuda
from tests.kernels.card import CARDS, INTERPRETING, Driver
from tests.scaling.runs import assert_same, fit, make_data, make_module, tiny

assert INTERPRETING, "These tests need TRITON_INTERPRET=1, as `make test-kernels` sets it."

# The interpreter runs one program after another, so the card and the shapes are as small as they can be.
CARD = replace(CARDS["H100"], processors=2)
SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 1}
NO_GPU = {cuda.GRAPHS}


@pytest.fixture(scope="module")
def driver():
    """One for all the tests, which so share their compiled code."""
    with pytest.MonkeyPatch.context() as patch:
        yield Driver(CARD).install(patch)


@pytest.fixture
def on_both(driver, on_backend, monkeypatch):
    """Gives what some work comes to on the generated kernels, and on the portable back end."""

    def run(work):
        driver.launches.clear()
        on_backend("cuda")
        monkeypatch.setattr(Cuda, "row_counts", (4,))
        monkeypatch.setattr("lit_rl.samplers.decoders.MOST_ROWS", 4)
        monkeypatch.setattr(Cuda, "turn_off", lambda _, path, reason: pytest.fail(f"{path}: {reason}"))
        found = work()
        assert any(kernel.attends for kernel, _ in driver.launches)
        on_backend("portable")
        return found, work()

    return run


def train(algorithm=GRPO, **settings):
    defaults = {
        "group_size": 2,
        "sampling": Sampling(3, 0.9, top_p=0.9),
        "cache_gb": 1e-4,
        "optimizer": torch.optim.SGD,
    }
    module = make_module(algorithm, tiny("qwen3", **SHAPE), **defaults | settings)
    return fit(module, make_data(["ab", "cde f"], batch_size=2), max_steps=1)


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_a_step_equals_the_portable_back_ends(on_both, algorithm):
    found, expected = on_both(partial(train, algorithm))
    assert all(gradient.any() for gradient in expected.gradients[0].values() if algorithm is GRPO)
    assert_same(found, expected)

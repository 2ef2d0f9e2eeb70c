import pytest
import torch

from lit_rl.functional.losses import value_loss


@pytest.mark.parametrize(
    ("value", "clip", "loss", "gradient"),
    [
        (0.1, 0.2, 0.405, -0.9),
        (0.5, 0.2, 0.32, 0),  # moved too far towards the return
        (-0.5, 0.2, 1.125, -1.5),  # moved away from it, which clipping never excuses
        (0.5, None, 0.125, -0.5),
    ],
)
def test_value_loss_from_an_old_value_of_0_to_a_return_of_1(value, clip, loss, gradient):
    values = torch.tensor(value, requires_grad=True)
    result = value_loss(values, torch.tensor(0.0), torch.tensor(1.0), clip)
    result.backward()
    assert (result.item(), values.grad.item()) == pytest.approx((loss, gradient))

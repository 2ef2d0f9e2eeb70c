"""Statistics over the entries that a mask selects."""

import math

import torch
from torch import Tensor

from lit_rl.errors import require


def at_least_fp32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def zero_padding(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return `values` in at least fp32, and 0 outside the mask if there is one.

    Use it on a formula's inputs. Masking only the output lets NaN padding into the gradient, as 0 × NaN.
    """
    if mask is None:
        return at_least_fp32(values)
    require_same_shape(values, mask)
    return at_least_fp32(values).where(mask.bool(), 0)


def select(values: Tensor, mask: Tensor) -> Tensor:
    """Return the entries inside the mask, flat and in at least fp32."""
    require_same_shape(values, mask)
    return at_least_fp32(values[mask.bool()])


def require_same_shape(values: Tensor, mask: Tensor) -> None:
    require(
        values.shape == mask.shape,
        f"The mask has shape {tuple(mask.shape)} and the values {tuple(values.shape)}. Give one mask entry a value.",
    )


def unit_for_squares(largest: Tensor) -> Tensor:
    """Return a divisor that lets fp32 hold the squares of values up to this size. A power of 2 rounds nothing."""
    return torch.ones_like(largest).masked_fill(largest > 2.0**40, 2.0**80)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of the values inside the mask, or 0 if there are none.

    Args:
        values: Any shape.
        mask: The same shape.

    Examples:
        >>> masked_mean(torch.tensor([1.0, 3.0, torch.nan]), torch.tensor([1, 1, 0]))
        tensor(2.)
    """
    selected = select(values, mask)
    return selected.sum() / max(len(selected), 1)


def masked_whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Return (values − mean) / √(unbiased variance + 1e-8) inside the mask, and 0 outside. Equal values give 0.

    Args:
        values: Any shape.
        mask: The same shape.

    Examples:
        >>> masked_whiten(torch.tensor([1.0, 2.0, 3.0, 99.0]), torch.tensor([1, 1, 1, 0]))
        tensor([-1.,  0.,  1.,  0.])
    """
    selected = select(values, mask)
    shifted = selected - selected[:1].detach()  # the mean of equal values can round away from them; that of zeros can't
    centered = shifted - shifted.mean()
    centered = centered / (unit := unit_for_squares(centered.abs().sum()))
    variance = centered.square().sum() / max(len(selected) - 1, 1) + 1e-8 / unit / unit
    return selected.new_zeros(values.shape).masked_scatter(mask.bool(), centered / variance.sqrt())


def masked_quantile(values: Tensor, mask: Tensor, q: float) -> Tensor:
    """Return the linearly interpolated quantile of the values inside the mask, or NaN if there are none.

    Unlike `torch.quantile`, it takes any dtype and any number of values.

    Args:
        values: Any shape.
        mask: The same shape.
        q: From 0 (the least value) to 1 (the greatest).

    Examples:
        >>> masked_quantile(torch.tensor([1.0, 2.0, 99.0]), torch.tensor([1, 1, 0]), 0.5)
        tensor(1.5000)
    """
    return quantile(select(values, mask), q)


def quantile(values: Tensor, q: float) -> Tensor:
    """Return the `masked_quantile` of values that are already selected."""
    require(0 <= q <= 1, f"q must be from 0 to 1, not {q}.")
    if len(values) == 0:
        return values.new_full((), math.nan)
    position = q * (len(values) - 1)  # a Python float, as fp32 can't count past 2^24
    ordered = values.topk(math.ceil(position) + 1, largest=False).values
    return ordered[math.floor(position)].lerp(ordered[math.ceil(position)], position % 1)

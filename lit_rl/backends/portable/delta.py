"""The gated delta rule, which is the recurrence of Qwen3.5 and its kin.

transformers has it in plain torch, and takes flash-linear-attention's kernels instead wherever those are installed.
Here the back end chooses, so that the kernels can be checked and turned off.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.backends.protocol import Forwards

CHUNKED, RECURRENT = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
SEGMENT_TOKENS = 512


def has_delta_rule(part: nn.Module) -> bool:
    """Return whether the transformers model or block is of a family that has the rule."""
    return hasattr(_family_of(part), CHUNKED)


@contextmanager
def delta_rule(part: nn.Module, kernels: bool = False) -> Iterator[None]:
    """For a while, have a model's family run the rule in plain torch, or its chunked form on the kernels."""
    family = _family_of(part)
    names = vars(family)
    chosen = _functions(family)[kernels] if CHUNKED in names else {}
    usual = {name: names[name] for name in chosen}
    names.update(chosen)
    try:
        yield
    finally:
        names.update(usual)


def with_delta_rule(model: nn.Module, forwards: Forwards, kernels: bool = False) -> Forwards:
    """Add `delta_rule` to the forward of each block with a recurrent layer, so that it holds in recomputing too."""

    def run(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with delta_rule(block, kernels):
            return forward(*args, **kwargs)

    parts = model.modules() if has_delta_rule(model) else ()
    blocks = [part for part in parts if hasattr(part, "linear_attn")]
    return forwards | {block: partial(run, block, forwards.get(block, block.forward)) for block in blocks}


def _family_of(part: nn.Module) -> Any:
    return inspect.getmodule(type(part).forward)  # The class itself may be a subclass that FSDP2 has made.


@cache
def _functions(family: ModuleType) -> dict[bool, dict[str, Callable[..., Any]]]:
    """Return a family's functions without and with the kernels. For one token, compiled torch moves less memory."""
    chunked = getattr(family, CHUNKED)
    recurrent = _in_torch(getattr(family, RECURRENT))
    forms = {False: partial(_in_segments, _in_torch(chunked)), True: chunked}
    return {kernels: {CHUNKED: torch.compiler.disable(form), RECURRENT: recurrent} for kernels, form in forms.items()}


def _in_torch(function: Any) -> Callable[..., Any]:
    """Find the function under transformers' two decorators. The outer one makes a module, for kernels from the hub."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _in_segments(
    chunked: Callable[..., Any],
    *inputs: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Run the chunked rule a segment at a time. Its backward's traffic is quadratic in the length that it is given."""
    outputs, state = [], initial_state
    for segment in zip(*(tensor.split(SEGMENT_TOKENS, dim=1) for tensor in (*inputs, g, beta)), strict=True):
        output, state = chunked(*segment, initial_state=state, output_final_state=True, **options)
        outputs.append(output)
    return torch.cat(outputs, dim=1), state if output_final_state else None

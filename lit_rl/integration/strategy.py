"""A strategy's private options, and methods of ours in place of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.strategies import Strategy


def has_static_graph(strategy: Strategy) -> bool:
    return bool(getattr(strategy, "_ddp_kwargs", {}).get("static_graph"))


def saves_shards(strategy: Strategy) -> bool:
    return getattr(strategy, "_save_distributed_checkpoint", False)


def replace_methods(strategy: Strategy, **methods: Callable[..., Any]) -> None:
    """Replace public methods on this one object, since the user chooses its class."""
    vars(strategy).update(methods)


@contextmanager
def without_other_ranks(strategy: Strategy) -> Iterator[None]:
    """Make the strategy wait for no other rank, so that one alone can save."""
    replace_methods(strategy, barrier=lambda *args, **kwargs: None, broadcast=lambda item, src=0: item)
    try:
        yield
    finally:
        del strategy.barrier, strategy.broadcast

"""Decoding a hybrid model on the tuned path. Attention reads pages as ever, and each branch has a slot for its state.

A state can neither skip padding nor give a token back. So the rows of a pass are equally long, and an episode goes on
only from the very tokens that its slot has seen.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from lit_rl.backends.portable.attention import TreeLayout
from lit_rl.backends.protocol import Branch, Layer, Layout, Pages, Prefill, Tokens
from lit_rl.backends.tensors import to_device
from lit_rl.backends.tree import PrefixTree
from lit_rl.models.attention import run_body
from lit_rl.models.layers import has_states
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.samplers.decoders import divide_memory
from lit_rl.samplers.tuned import TunedDecoder
from lit_rl.types import ModelInput

STATE_SHARE = 1 / 2  # of the cache's memory, at most
LEAST_STATES_A_ROW = 2.25  # its slot, the copy that it works on, and a share of its prompt's
MOST_SLOTS_A_ROW = 8  # the others are for episodes between their turns


def tuned_decoder(policy: PolicyCopy, draft_tokens: int | None, cache_dtype: torch.dtype | None) -> TunedDecoder:
    if has_states(policy.model.config):
        return HybridDecoder(policy, 0, cache_dtype)  # a state couldn't give a wrong draft back
    return TunedDecoder(policy, draft_tokens, cache_dtype)


class HybridDecoder(TunedDecoder):
    _cache: "StateCache"

    def _divide_memory(self) -> tuple[int, float]:
        self._states = States(self._model, self._backend.device)
        (rows, memory) = divide_memory(self._policy)
        size = self._states.row_bytes
        count = int(STATE_SHARE * memory // size)
        rows = max(1, min(rows, int(count / LEAST_STATES_A_ROW)))
        self._slots = max(2, min(count - rows, MOST_SLOTS_A_ROW * rows))
        return rows, max(0, memory - (rows + self._slots) * size)

    def _make_cache(self, tokens: int) -> "StateCache":
        pages = self._backend.pages(self._policy.attention_calls, tokens, self._cache_dtype)
        return StateCache(pages, tokens, self._states, self.most_rows, self._slots)

    def _rows_for(self, turns: int) -> int:
        return min(self.most_rows, super()._rows_for(turns))

    def _reusable(self, known: Tokens, wanted: Tokens) -> int:
        return len(known) if known == wanted[: len(known)] else 0

    def _keep(self, order: Sequence[Branch], counts: Sequence[int], passes: int) -> Sequence[int]:
        """A row that ran on past its turn's end keeps the state from before these few passes."""
        self._cache.store({row: branch for row, branch in enumerate(order) if counts[row] == passes})
        return [count if count == passes else 0 for count in counts]


class States(DynamicCache):
    """transformers' cache for the recurrent layers, whose tensors can be swapped. Keys and values pass through."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__(config=model.config)
        run_body(model, Rows(TreeLayout(PrefixTree([ModelInput((0,))]), device), 1, 1, self))  # which shapes the states
        tables = [getattr(layer, name, {}) for layer in self.layers for name in ("conv_states", "recurrent_states")]
        self._places = [(table, key) for table in tables for key, state in table.items() if state is not None]
        self._like = [table[key] for table, key in self._places]
        self.row_bytes = sum(state.nbytes for state in self._like)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return keys, values

    def of_layer(self, index: int) -> Self:
        """Return a cache whose only layer is this one."""
        states = copy(self)
        states.layers = self.layers[index : index + 1]
        return states

    def empty(self, rows: int) -> list[Tensor]:
        return [state.new_empty(rows, *state.shape[1:]) for state in self._like]

    def use(self, tensors: Sequence[Tensor]) -> None:
        """Make these the states, which the layers then update in place."""
        for (table, key), tensor in zip(self._places, tensors, strict=True):
            table[key] = tensor


class Rows:
    """A `Layout` that folds the one row of another into equally long rows. It `decodes` unless it prefills."""

    def __init__(self, flat: Any, rows: int, tokens: int, states: States, decodes: bool = False) -> None:
        self._flat = flat
        self._shape = (rows, tokens)
        self._used = rows * tokens
        self.ids, self.positions = self._folded(flat.ids), self._folded(flat.positions)
        self.states = states
        self.decodes = decodes

    def of_layer(self, index: int) -> Self:
        """Return the layout for one block, whose compiled code is shared and so doesn't know its index."""
        layout = copy(self)
        layout._flat = self._flat.of_layer(index)
        return layout

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        spare = (0, 0, 0, self._flat.ids.shape[1] - self._used)
        inputs = (pad(tensor.transpose(0, 1).flatten(1, 2), spare)[None] for tensor in (query, key, value))
        return self._folded(self._flat.attend(layer, *inputs))

    def _folded(self, row: Tensor) -> Tensor:
        return row[0, : self._used].unflatten(0, self._shape)


class StateCache:
    """A `Cache` of pages and states. A pass works on copies, whose addresses stay. Slot 0 has the first state."""

    paged = True

    def __init__(self, pages: Pages, tokens: int, states: States, rows: int, slots: int) -> None:
        self._pages = pages
        self._tokens = tokens
        self._states = states
        self._most_rows = rows
        self._count = slots
        self._stored, self._working = states.empty(1 + slots), states.empty(rows)
        for stored in self._stored:
            stored[0] = 0
        self._slots: dict[Branch | None, int] = {}  # 0 until the branch has a state to keep
        self._free = list(range(slots, 0, -1))

    @property
    def size(self) -> int:
        return self._pages.size + (self._tokens + 1) * (len(self._slots) > self._count)

    def reserve(self, branch: Branch) -> None:
        self._pages.reserve(branch)
        self._slots.setdefault(branch, 0)

    def drop(self, branch: Branch) -> None:
        self._pages.drop(branch)
        if slot := self._slots.pop(branch):
            self._free.append(slot)

    def hold(self) -> None:
        self._pages.hold()

    def prefill(self, branches: Sequence[Branch]) -> Iterator[Prefill]:
        """Prefill in pieces whose lengths are powers of two, so that branches of any length share a few passes."""
        most = self._pages.prefill_tokens
        for prompts in (True, False):
            kind = [branch for branch in branches if (branch.prompt is None) == prompts]
            for length in (1 << power for power in reversed(range(most.bit_length()))):
                while group := [branch for branch in kind if len(branch.tokens) - branch.known >= length]:
                    del group[min(self._most_rows, most // length) :]
                    self._load(group, len(group))
                    flat, stretches = next(self._pages.prefill(group, length))
                    yield Prefill(Rows(flat, len(group), length, self._states), stretches)
                    self.store(dict(enumerate(group)))
                    for branch in group:
                        branch.known += length

    def arrange(self, branches: Sequence[Branch], rows: int) -> tuple[list[Branch], Tensor]:
        order, index = self._pages.arrange(branches, rows)
        self._load(order, rows)
        return order, index

    def step(self, ids: Tensor, positions: Tensor, index: Tensor) -> Layout:
        return Rows(self._pages.step(ids, positions, index), len(ids), 1, self._states, decodes=True)

    def store(self, branches: dict[int, Branch]) -> None:
        """Keep the states that these rows of the last pass have reached."""
        self._slots |= {branch: self._free.pop() for branch in branches.values() if not self._slots[branch]}
        rows, slots = self._indices(list(branches)), self._indices([self._slots[each] for each in branches.values()])
        for stored, working in zip(self._stored, self._working, strict=True):
            stored[slots] = working[rows]

    def _load(self, branches: Sequence[Branch], rows: int) -> None:
        latest = [branch if branch.known else branch.prompt for branch in branches]
        slots = [self._slots[branch] if branch and branch.known else 0 for branch in latest]
        index = self._indices(slots + [0] * (rows - len(slots)))
        views = [tensor[:rows] for tensor in self._working]
        for stored, view in zip(self._stored, views, strict=True):
            torch.index_select(stored, 0, index, out=view)
        self._states.use(views)

    def _indices(self, numbers: list[int]) -> Tensor:
        return to_device(numbers, self._stored[0].device)

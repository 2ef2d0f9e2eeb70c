"""Decoding a hybrid model on the tuned path. Attention reads pages as ever, and each branch has a slot for its state.

A state can neither skip padding nor give a token back. So the rows of a pass are equally long, and an episode goes on
only from the very tokens that its slot has seen.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import DynamicCache

from lit_rl.backends.portable.attention import TreeLayout
from lit_rl.backends.protocol import Branch, Layer, Layout, Pages, Tokens
from lit_rl.backends.tree import PrefixTree
from lit_rl.models.attention import run_body
from lit_rl.models.layers import has_states
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.samplers.decoders import divide_memory
from lit_rl.samplers.tuned import TunedDecoder

STATE_SHARE = 1 / 2  # of the cache's memory, at most
LEAST_STATES_A_ROW = 2.25  # its slot, the copy that it works on, and a share of its prompt's
MOST_SLOTS_A_ROW = 8  # the others are for episodes between their turns


def tuned_decoder(policy: PolicyCopy) -> TunedDecoder:
    return HybridDecoder(policy) if has_states(policy.model.config) else TunedDecoder(policy)


class HybridDecoder(TunedDecoder):
    _cache: "StateCache"

    def _divide_memory(self) -> tuple[int, float]:
        self._states = States(self._model, self._backend.device)
        (rows, memory), size = divide_memory(self._policy), self._states.row_bytes
        count = int(STATE_SHARE * memory // size)
        rows = max(1, min(rows, int(count / LEAST_STATES_A_ROW)))
        self._slots = max(2, min(count - rows, MOST_SLOTS_A_ROW * rows))
        return rows, max(0, memory - (rows + self._slots) * size)

    def _blocks(self) -> Sequence[nn.Module]:
        return ()  # each reads its own part of the states, so they couldn't share compiled code

    def _make_cache(self, tokens: int) -> "StateCache":
        pages = self._backend.pages(self._policy.attention_calls, tokens)
        return StateCache(pages, tokens, self._states, self.most_rows, self._slots)

    def _rows_for(self, turns: int) -> int:
        return min(self.most_rows, super()._rows_for(turns))

    def _reusable(self, known: Tokens, wanted: Tokens) -> int:
        return len(known) if known == wanted[: len(known)] else 0

    def _keep(self, order: Sequence[Branch], counts: Sequence[int], steps: int) -> Sequence[int]:
        """A row that ran on past its turn's end keeps the state from before these few steps."""
        self._cache.store({row: branch for row, branch in enumerate(order) if counts[row] == steps})
        return [count if count == steps else 0 for count in counts]


class States(DynamicCache):
    """transformers' cache for the recurrent layers, whose tensors can be swapped. Keys and values pass through."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__(config=model.config)
        run_body(model, Rows(TreeLayout(PrefixTree([(0,)]), device), 1, 1, self))  # which shapes the states
        tables = [getattr(layer, name, {}) for layer in self.layers for name in ("conv_states", "recurrent_states")]
        self._places = [(table, key) for table in tables for key, state in table.items() if state is not None]
        self._like = [table[key] for table, key in self._places]
        self.row_bytes = sum(state.nbytes for state in self._like)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return keys, values

    def empty(self, rows: int) -> list[Tensor]:
        return [state.new_empty(rows, *state.shape[1:]) for state in self._like]

    def use(self, tensors: Sequence[Tensor]) -> None:
        """The layers update them in place."""
        for (table, key), tensor in zip(self._places, tensors, strict=True):
            table[key] = tensor


class Rows:
    """A `Layout` that folds the one row of another into equally long rows."""

    def __init__(self, flat: Layout, rows: int, tokens: int, states: States) -> None:
        self._flat, self._shape, self._used, self.states = flat, (rows, tokens), rows * tokens, states
        self.ids, self.positions = self._folded(flat.ids), self._folded(flat.positions)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        spare = (0, 0, 0, self._flat.ids.shape[1] - self._used)
        inputs = (pad(tensor.transpose(0, 1).flatten(1, 2), spare)[None] for tensor in (query, key, value))
        return self._folded(self._flat.attend(layer, *inputs))

    def _folded(self, row: Tensor) -> Tensor:
        return row[0, : self._used].unflatten(0, self._shape)


class StateCache:
    """A `Cache` of pages and states. A pass works on copies, whose addresses stay. Slot 0 has the first state."""

    def __init__(self, pages: Pages, tokens: int, states: States, rows: int, slots: int) -> None:
        self._pages, self._tokens, self._states, self._most_rows, self._count = pages, tokens, states, rows, slots
        self._stored, self._working = states.empty(1 + slots), states.empty(rows)
        for stored in self._stored:
            stored[0] = 0
        self._slots: dict[Branch | None, int] = {}

    def size(self, branches: Sequence[Branch]) -> int:
        return self._pages.size(branches) + (self._tokens + 1) * (len(branches) > self._count)

    def hold(self, branches: Sequence[Branch]) -> None:
        self._pages.hold(branches)
        kept = {branch: self._slots[branch] for branch in branches if branch in self._slots}
        free = iter(sorted(set(range(1, 1 + self._count)) - set(kept.values())))
        self._slots = {branch: kept.get(branch) or next(free) for branch in branches}

    def prefill(self, branches: Sequence[Branch]) -> Iterator[Layout]:
        """In pieces whose lengths are powers of two, so that branches of any lengths take few passes together."""
        most = self._pages.prefill_tokens
        for prompts in (True, False):
            kind = [branch for branch in branches if (branch.prompt is None) == prompts]
            for length in (1 << power for power in reversed(range(most.bit_length()))):
                while group := [branch for branch in kind if len(branch.tokens) - branch.known >= length]:
                    del group[min(self._most_rows, most // length) :]
                    self._load(group, len(group))
                    yield Rows(next(self._pages.prefill(group, length)), len(group), length, self._states)
                    self.store(dict(enumerate(group)))
                    for branch in group:
                        branch.known += length

    def arrange(self, branches: Sequence[Branch], rows: int) -> tuple[list[Branch], Tensor]:
        order, index = self._pages.arrange(branches, rows)
        self._load(order, rows)
        return order, index

    def step(self, ids: Tensor, positions: Tensor, index: Tensor) -> Layout:
        return Rows(self._pages.step(ids, positions, index), len(ids), 1, self._states)

    def store(self, branches: dict[int, Branch]) -> None:
        """Keep the states that these rows of the last pass have reached."""
        rows, slots = self._indices(list(branches)), self._indices([self._slots[each] for each in branches.values()])
        for stored, working in zip(self._stored, self._working, strict=True):
            stored[slots] = working[rows]

    def _load(self, branches: Sequence[Branch], rows: int) -> None:
        latest = [branch if branch.known else branch.prompt for branch in branches]
        slots = [self._slots[branch] if branch and branch.known else 0 for branch in latest]
        index, views = self._indices(slots + [0] * (rows - len(slots))), [tensor[:rows] for tensor in self._working]
        for stored, view in zip(self._stored, views, strict=True):
            torch.index_select(stored, 0, index, out=view)
        self._states.use(views)

    def _indices(self, numbers: list[int]) -> Tensor:
        return self._stored[0].new_tensor(numbers, dtype=torch.long)

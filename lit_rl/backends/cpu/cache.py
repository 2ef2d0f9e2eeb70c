"""The key-value cache as cache.cpp reads it: a slot for each prompt, and one for each row, in the rows' order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lit_rl.backends.cpu.arena import empty
from lit_rl.backends.cpu.kernels import NO_WINDOW, builds, kernel, without_gaps
from lit_rl.backends.cpu.tree import KernelTree, suits_kernels
from lit_rl.backends.protocol import AttentionCall, Branch, Layer, Layout, Prefill
from lit_rl.backends.tree import PrefixTree

LEAST_WIDTH = 16


def suits_cache(call: AttentionCall) -> bool:
    return call.owns and suits_kernels(*call[:4]) and builds("cache", **_macros(call.query, call.key))


def _macros(query: Tensor, key: Tensor) -> dict[str, torch.dtype | int]:
    return {"OPERAND": key.dtype, "DIM": key.shape[3], "GROUP": query.shape[1] // key.shape[1]}


class _Slots:
    """Each layer's keys and values, as `[2, slots, heads, width, dim]`. The kernel reads only what was written."""

    def __init__(self, calls: Sequence[AttentionCall]) -> None:
        self.stores = {layer.index: key.new_empty(2, 0, key.shape[1], 0, key.shape[3]) for layer, _, key, *_ in calls}
        self.count = self.width = 0
        self.of: dict[Branch | None, int] = {}

    def hold(self, branches: Sequence[Branch]) -> None:
        self.of = {branch: self.of[branch] for branch in branches if branch in self.of}
        if len(branches) > self.count:
            self.resize(len(branches), min(self.width, 1 + max(branch.room for branch in branches)))
        free = iter(sorted(set(range(self.count)) - set(self.of.values())))
        self.of |= {branch: next(free) for branch in branches if branch not in self.of}

    def resize(self, count: int, width: int) -> None:
        """Change the number and the width of the slots, and close the gaps between those in use."""
        kept = sorted(self.of, key=self.of.__getitem__)
        slots = [self.of[branch] for branch in kept]
        held = min(width, self.width)
        for index, old in self.stores.items():
            new = self.stores[index] = empty((2, count, old.shape[2], width, old.shape[4]), old, grow=False)
            new[:, : len(kept), :, :held] = old[:, slots, :, :held]
        self.count, self.width = count, width
        self.of = {branch: slot for slot, branch in enumerate(kept)}

    def to_front(self, branches: Sequence[Branch]) -> list[Branch]:
        """Bring the branches into the first slots with the fewest moves, and return them in their slots' order."""
        wanted = set(branches)
        owners = {slot: branch for branch, slot in self.of.items()}
        gaps = [slot for slot in range(len(branches)) if owners.get(slot) not in wanted]
        movers = [self.of[branch] for branch in branches if self.of[branch] >= len(branches)]
        pairs = list(zip(gaps, movers, strict=True))
        moves = {to: origin for pair in pairs for to, origin in (pair, pair[::-1]) if origin in owners}
        for store in self.stores.values() if moves else ():
            store[:, list(moves)] = store[:, list(moves.values())]
        self.of |= {owners[origin]: to for to, origin in moves.items()}
        return sorted(branches, key=self.of.__getitem__)


class RowCache:
    """A `Cache` whose rows' slots widen in stages."""

    paged = False

    def __init__(self, calls: Sequence[AttentionCall], prefill_tokens: int) -> None:
        self._prompts, self._rows = _Slots(calls), _Slots(calls)
        self._prefill_tokens = prefill_tokens
        self._device = calls[0].key.device
        self._rooms: tuple[dict[Branch, int], dict[Branch, int]] = {}, {}  # of the prompts, and of the rows
        self._held = True

    @property
    def size(self) -> int:
        return sum(len(rooms) * max(rooms.values(), default=0) for rooms in self._rooms)

    def reserve(self, branch: Branch) -> None:
        self._rooms[branch.prompt is not None][branch] = branch.room
        self._held = False

    def drop(self, branch: Branch) -> None:
        del self._rooms[branch.prompt is not None][branch]

    def hold(self) -> None:
        if self._held:
            return
        self._held = True
        prompts, rows = map(list, self._rooms)
        self._prompts.hold(prompts)
        self._rows.hold(rows)
        if (longest := max((prompt.room for prompt in prompts), default=0)) > self._prompts.width:
            self._prompts.resize(len(prompts), longest)
        self._most_width = 1 + max((row.room for row in rows), default=0)

    def prefill(self, branches: Sequence[Branch]) -> Iterator[Prefill]:
        unknown = [branch for branch in branches if branch.known < len(branch.tokens)]
        prompts = [branch for branch in unknown if branch.prompt is None]
        rows = [branch for branch in unknown if branch.prompt is not None]
        starts, used = [], self._prefill_tokens
        for place, prompt in enumerate(prompts):
            used += prompt.room
            if used > self._prefill_tokens:
                starts.append(place)
                used = prompt.room
        for start, stop in pairwise([*starts, len(prompts)]):
            tree = _Prompts(prompts[start:stop], self._prompts, self._device)
            yield Prefill(
                tree, [x.stretch(0, path) for x, path in zip(prompts[start:stop], tree.tree.paths, strict=True)]
            )
        if rows:
            rows, index = self.arrange(rows, len(rows))
            fresh = [row.tokens[row.known :] for row in rows]
            width = max(map(len, fresh))
            ids = index.new_tensor([tokens + (0,) * (width - len(tokens)) for tokens in fresh])
            known, lengths = index.new_tensor([(row.known, len(row.tokens)) for row in rows]).T[..., None]
            # Padding goes to the column after a row's last, which the next step overwrites.
            columns = torch.minimum(known + torch.arange(width, device=self._device), lengths)
            stride = max(1, self._prefill_tokens // len(rows))
            for done in range(0, width, stride):
                part, own = ids[:, done : done + stride], columns[:, done : done + stride]
                table = zip(rows, np.arange(part.numel()).reshape(part.shape), fresh, strict=True)
                stretches = [row.stretch(row.known + done, places[: len(new[done:])]) for row, places, new in table]
                layout = RowLayout(part, own + index[1, :, None], own, index, self._prompts, self._rows)
                yield Prefill(layout, stretches)

    def arrange(self, branches: Sequence[Branch], rows: int) -> tuple[list[Branch], Tensor]:
        needed = 1 + max(len(branch.tokens) for branch in branches)
        if needed > self._rows.width:
            self._rows.resize(len(self._rows.of), min(self._most_width, max(LEAST_WIDTH, 2 * needed)))
        order = self._rows.to_front(branches)
        index = [[self._prompts.of[row.prompt] for row in order], [row.start for row in order]]
        return order, torch.tensor(index, device=self._device)

    def step(self, ids: Tensor, positions: Tensor, index: Tensor) -> Layout:
        columns = (positions - index[1]).clamp(max=self._rows.width - 1)
        return RowLayout(ids[:, None], positions[:, None], columns[:, None], index, self._prompts, self._rows)


@dataclass
class RowLayout:
    """A `Layout` for the first rows, whose tokens go to these `columns`. `index` has each prompt's slot and length."""

    ids: Tensor
    positions: Tensor
    columns: Tensor
    index: Tensor
    prompts: _Slots
    rows: _Slots

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, tokens, dim = query.shape
        outputs = query.new_empty(rows, tokens, heads, dim)
        attend = kernel("cache", "attend", **_macros(query, key))
        attend(outputs, *map(without_gaps, (query, key, value)), *self.for_kernel(layer, key.shape, key.dtype))
        return outputs

    def for_kernel(self, layer: Layer, key_shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor | float, ...]:
        """Return the last arguments of the kernel `attend`, for new keys of this shape and type."""
        rows, heads, tokens, dim = key_shape
        shared, own = (slots.stores[layer.index].flatten(0, 1) for slots in (self.prompts, self.rows))
        assert (rows, tokens) == self.columns.shape, "attention has other tokens than the model was given"
        assert (own.shape[1], own.shape[3], own.dtype) == (heads, dim, dtype), "layers share an index"
        return shared, own, *self.index, self.columns, layer.window or NO_WINDOW, float(layer.scale)


class _Prompts(KernelTree):
    """A `Layout` that runs prompts as a tree, and leaves their keys and values in their slots."""

    def __init__(self, prompts: Sequence[Branch], slots: _Slots, device: torch.device) -> None:
        tree = PrefixTree([prompt.input for prompt in prompts])
        tree.read = [0]  # No hidden state is wanted, so the last block does almost nothing.
        super().__init__(tree, device)
        width = max(map(len, tree.paths))
        self._paths = self.ends.new_tensor([[*path, *[0] * (width - len(path))] for path in tree.paths])
        self._stores = slots.stores
        self._slots = [slots.of[prompt] for prompt in prompts]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        along_paths = torch.cat([key, value])[:, :, self._paths].transpose(1, 2)
        self._stores[layer.index][:, self._slots, :, : self._paths.shape[1]] = along_paths
        return super().attend(layer, query, key, value)

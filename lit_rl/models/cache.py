"""The tuned path's key-value cache: each prompt is stored and read once, however many rows continue it."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_rl.models.arena import empty
from lit_rl.models.attention import Layer, as_bias, in_reach
from lit_rl.models.kernels import NO_WINDOW, kernel, without_gaps
from lit_rl.models.packing import PackedRow
from lit_rl.models.padded import pad

GROWTH_TOKENS = 16


class SharedPromptCache:
    """A `Layout` for rows that each continue one of some prompts.

    A layer has two stores, `[2, prompts or rows, heads, tokens, dim]` with keys first. A row's own tokens are written
    in place from column 0, so there are no holes, and whatever lies beyond a row's length is out of its reach. The
    active rows come first; the others keep their tokens for their next turn.

    The rows' store grows in stages. Without the kernels it is read whole, since torch would copy a slice of it.
    """

    def __init__(self, prompt_lengths: Sequence[int], prompt_of_row: Sequence[int], device: torch.device) -> None:
        self._prompt_lengths = list(prompt_lengths)
        self._prompt_of_row = list(prompt_of_row)
        self._device = device
        self._shared: dict[int, Tensor] = {}
        self._own: dict[int, Tensor] = {}
        self._capacity = self._limit = 0
        self._doubles = True

    def store_prompts(self, layer: Layer, prompts: slice, paths: Tensor, key: Tensor, value: Tensor) -> None:
        """Keep the keys and values of some prompts, which lie at `[prompts, tokens]` places of a packed row."""
        if layer.index not in self._shared:
            _, heads, _, dim = key.shape
            longest = max(self._prompt_lengths)
            shape = 2, len(self._prompt_lengths), heads, longest, dim
            self._shared[layer.index] = empty(shape, key, grow=False).zero_()
            self._own[layer.index] = key.new_zeros(2, len(self._prompt_of_row), heads, 0, dim)
            # Doubling copies far less, but only the kernels skip the empty columns.
            self._doubles &= layer.suits_kernels(key, key, value)
        self._shared[layer.index][:, prompts, :, : paths.shape[1]] = torch.cat([key, value])[:, :, paths].transpose(
            1, 2
        )

    def resize(self, rows: Sequence[int], limit: int) -> None:
        """Keep only these rows, all active, which will each hold fewer tokens than the limit."""
        self._capacity, self._limit = min(limit, self._capacity), limit
        for index, old in self._own.items():
            self._own[index] = old[:, list(rows), :, : self._capacity].contiguous()
        self._prompt_of_row = [self._prompt_of_row[row] for row in rows]
        self._activate(len(rows))

    def reorder(self, order: Sequence[int], active: int) -> None:
        """Put row `order[i]` in place i, copying only the rows that move."""
        moves = [[place, row] for place, row in enumerate(order) if place != row]
        if moves:
            places, rows = torch.tensor(moves, device=self._device).T
            for own in self._own.values():
                own[:, places] = own[:, rows]
        self._prompt_of_row = [self._prompt_of_row[row] for row in order]
        self._activate(active)

    def grow(self, width: int) -> None:
        """Make room for the columns before `width`."""
        if width < self._capacity:  # the last column stays spare, for padding
            return
        spare = max(GROWTH_TOKENS, width if self._doubles else width // 8)
        held, self._capacity = self._capacity, min(self._limit, width + spare)
        for index, old in self._own.items():
            own = self._own[index] = empty((*old.shape[:3], self._capacity, old.shape[4]), old, grow=False)
            own[:, :, :, :held], own[:, :, :, held:] = old, 0

    def aim(self, columns: Tensor) -> Tensor:
        """Prepare to take `[rows, tokens]` at these columns, and give their positions."""
        self._columns = columns.clamp(max=self._capacity - 1)
        self._biases: dict[int | None, Tensor] = {}
        return self._starts + self._columns

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, tokens, dim = query.shape
        if layer.suits_kernels(query, key, value):
            outputs = query.new_empty(rows, tokens, heads, dim)
            attend = kernel("cache", "attend", OPERAND=key.dtype, DIM=dim, GROUP=heads // key.shape[1])
            attend(outputs, *map(without_gaps, (query, key, value)), *self.for_kernel(layer, key.shape, key.dtype))
            return outputs
        shared, own = self._shared[layer.index], self._own[layer.index]
        own[0, self._rows, :, self._columns] = key.transpose(1, 2)
        own[1, self._rows, :, self._columns] = value.transpose(1, 2)
        own = own[:, :rows]
        # Query heads that share a key head become extra queries of it.
        query = (query * layer.scale).reshape(rows, key.shape[1], -1, dim)
        scores = layer.cap(torch.cat([self._times_prompt(query, shared[0].mT), query @ own[0].mT], dim=-1))
        scores = scores.view(rows, heads, tokens, -1).add_(self._bias(layer.window, scores.dtype))
        weights = scores.softmax(dim=-1).view(*query.shape[:3], -1)
        on_prompt, on_own = weights.split([shared.shape[3], self._capacity], dim=-1)
        output = self._times_prompt(on_prompt, shared[1]).add_(on_own @ own[1])
        return output.view(rows, heads, tokens, dim).transpose(1, 2)

    def for_kernel(self, layer: Layer, key_shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor | float, ...]:
        """The last arguments of the kernel `attend`, for new keys of this shape and type."""
        rows, heads, tokens, dim = key_shape
        shared, own = self._shared[layer.index].flatten(0, 1), self._own[layer.index].flatten(0, 1)
        assert (rows, tokens) == self._columns.shape, "attention has other tokens than the model was given"
        assert (own.shape[1], own.shape[3], own.dtype) == (heads, dim, dtype), "layers share an index"
        return shared, own, self._prompts, self._starts, self._columns, layer.window or NO_WINDOW, float(layer.scale)

    def _activate(self, count: int) -> None:
        prompts, taken, seats = self._prompt_of_row[:count], Counter[int](), []
        for prompt in prompts:
            seats.append(taken[prompt])
            taken[prompt] += 1
        lengths = [self._prompt_lengths[prompt] for prompt in prompts]
        self._prompts, self._seats, starts = torch.tensor([prompts, seats, lengths], device=self._device)
        self._starts = starts[:, None]
        self._rows = torch.arange(count, device=self._device)[:, None]
        self._most_seats = max(taken.values())

    def _times_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """`left[row] @ right[the row's prompt]`, with a prompt's rows seated side by side in one product."""
        prompts, heads = right.shape[:2]
        seated = left.new_zeros(prompts, heads, self._most_seats, *left.shape[2:])
        seated[self._prompts, :, self._seats] = left
        product = seated.flatten(2, 3) @ right
        return product.unflatten(2, (self._most_seats, -1))[self._prompts, :, self._seats]

    def _bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._biases:
            shared = torch.arange(max(self._prompt_lengths), device=self._device)
            own = torch.arange(self._capacity, device=self._device)
            on_prompt = in_reach(self._starts + self._columns, shared, window) & (shared < self._starts[..., None])
            visible = torch.cat([on_prompt, in_reach(self._columns, own, window)], dim=-1)
            self._biases[window] = as_bias(visible[:, None], dtype)
        return self._biases[window]


class Prefill(PackedRow):
    """A `Layout` that runs a cache's prompts from the `first` on, and leaves their keys and values there."""

    def __init__(
        self, cache: SharedPromptCache, first: int, prompts: list[tuple[int, ...]], device: torch.device
    ) -> None:
        super().__init__(prompts, device)
        self._cache = cache
        self._prompts = slice(first, first + len(prompts))
        self.read = torch.tensor([path[-1] for path in self.paths], device=device)
        self._padded_paths, _ = pad(self.paths, device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._cache.store_prompts(layer, self._prompts, self._padded_paths, key, value)
        return super().attend(layer, query, key, value)

"""Decoding on the tuned path, over the back end's cache."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product, takewhile
from operator import eq
from typing import Any

import torch
from torch import Tensor

from lit_rl.backends.hooks import hooked
from lit_rl.backends.protocol import Backend, Branch, Cache, Drawing, Draws, LogitShape, Tokens
from lit_rl.backends.tensors import to_device
from lit_rl.keys import Key
from lit_rl.models.attention import run_body, standing_in
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.scorer import blocks_of
from lit_rl.models.seeing import position_shift, seeing, two_way_runs
from lit_rl.samplers.decoders import divide_memory, last_position, read_draws, uniforms_for
from lit_rl.samplers.drafts import LONGEST, USUAL_DRAFT_TOKENS, Drafter, PassCost, Step
from lit_rl.samplers.turn import Turn
from lit_rl.types import ModelInput


class TunedDecoder:
    """Prefills each distinct prompt once. A turn's first pass feeds its last given token, as the others do."""

    forced_shape: tuple[int, int] | None = None  # the start-up check sets the least rows and the width, to reach each

    def __init__(
        self, policy: PolicyCopy, draft_tokens: int | None = 0, cache_dtype: torch.dtype | None = None
    ) -> None:
        model, backend = policy.model, policy.backend
        self._policy = policy
        self._model = model
        self._backend = backend
        self._cache_dtype = cache_dtype
        self.most_rows, memory = self._divide_memory()
        stored = [tensor for call in policy.attention_calls if call.owns for tensor in (call.key, call.value)]
        token_bytes = sum(tensor.numel() * (cache_dtype or tensor.dtype).itemsize for tensor in stored)
        self._budget = int(memory // token_bytes)
        self._cost = PassCost.of(policy, token_bytes) if draft_tokens is None and backend.ridge_tokens else None
        self.width = 1 + (USUAL_DRAFT_TOKENS if self._cost else draft_tokens or 0)
        self._drafter = Drafter(self.width, self._budget, backend.device) if self.width > 1 else None
        self._forwards = backend.decoding_stand_ins(model, blocks_of(model), policy.may_copy)
        self._branches: dict[Key, Branch] = {}
        self._prompts: dict[ModelInput, Branch] = {}
        self._readers = Counter[Branch]()  # of each prompt
        self._unfilled: dict[Key, Branch] = {}  # those that have been admitted since the last prefill
        self._needs_pages = bool(self._drafter or cache_dtype)
        self._open_cache(self._budget)

    @property
    def fits(self) -> bool:
        return self._cache.size <= (self._budget if len(self._branches) > 1 else self._capacity)

    def admit(self, turn: Turn, ahead: int) -> bool:
        episode = turn.request.episode
        if not self._cache.paged and two_way_runs(self._model.config, turn.request.input):
            self._move_to_pages()
        opening = turn.request.prompt_input.without_last()
        resting = self._branches.get(episode)
        if resting and resting.prompt is not self._prompts.get(opening):
            self.forget(episode)
            resting = None
        branch = resting or self._add_branch(episode, opening)
        self._reserve(branch, turn, ahead if self._cache.paged else turn.room)
        if self.fits:
            given = turn.input.between(len(opening), -1)
            branch.known = self._reusable(branch.input.identities[: branch.known], given.identities)
            branch.tokens, branch.media, branch.runs = given.ids, given.media, two_way_runs(self._model.config, given)
            branch.shift = position_shift(self._model, turn.request.input)
            self._unfilled[episode] = branch
            if self._drafter:
                self._drafter.read([turn], [(0,) * LONGEST + turn.text])
            return True
        if len(self._branches) == 1:  # it exceeds the budget by itself
            self._reserve(branch, turn, turn.room)
            size = self._cache.size
            self.forget(episode)
            self._open_cache(size)
            return self.admit(turn, ahead)
        if resting:
            self._trim(resting)
        else:
            self.forget(episode)
        return False

    def reserve(self, turns: Sequence[Turn], ahead: int) -> None:
        for turn in turns if self._cache.paged else ():
            self._reserve(self._branches[turn.request.episode], turn, ahead)

    def decode(self, turns: Sequence[Turn], passes: int) -> tuple[int, int]:
        with standing_in(self._forwards):
            self._prefill()
            turn_of = {self._branches[turn.request.episode]: turn for turn in turns}
            rows = self._rows_for(len(turns))
            order, index = self._cache.arrange(list(turn_of), rows)
            turns = [turn_of[branch] for branch in order]
            idle = [0] * (rows - len(turns))
            lasts = [turn.last(1)[0] for turn in turns]
            places = [branch.start + branch.known for branch in order]
            shifts = [branch.shift for branch in order]
            tokens, starts, moved = to_device([lasts + idle, places + idle, shifts + idle], self._backend.device)
            extra = [moved] if any(shifts) else []

            def step(*tensors: Tensor) -> Draws:
                return self._step(turns[0].drawing, index, *tensors, *extra)

            if self._drafter and self._drafts(rows, order):
                counts, taken = self._drafter.decode(turns, starts, passes, step)
            else:
                counts = self._decode_singly(turns, tokens, starts, passes, step)
                taken = sum(counts)
        for branch, turn, last, count in zip(order, turns, lasts, self._keep(order, counts, passes), strict=True):
            branch.tokens += (last, *turn.tokens[-count:-1]) if count else ()
            branch.known = len(branch.tokens)
            if turn.stop_reason:
                self._trim(branch)
        return sum(counts), taken

    def forget(self, episode: Key) -> None:
        self._unfilled.pop(episode, None)
        if (branch := self._branches.pop(episode, None)) and (prompt := branch.prompt):
            self._cache.drop(branch)
            self._readers[prompt] -= 1
            if not self._readers[prompt]:
                del self._readers[prompt], self._prompts[prompt.input]
                self._cache.drop(prompt)

    def widths_for(self, rows: int) -> list[int]:
        """Return how many tokens a pass of so many rows may feed each of them."""
        if self._cost is None:
            return [self.width]
        extremes = product((1, rows), (0, self._budget))
        return sorted({self.width if self._cost.drafts_pay(rows, self.width, *each) else 1 for each in extremes})

    def _drafts(self, rows: int, branches: Sequence[Branch]) -> bool:
        if self.forced_shape:
            return self.forced_shape[1] > 1
        cached = min(self._budget, sum(branch.known for branch in _with_prompts(branches)))
        return self._cost is None or self._cost.drafts_pay(rows, self.width, len(branches), cached)

    def _decode_singly(
        self, turns: Sequence[Turn], tokens: Tensor, starts: Tensor, passes: int, step: Step
    ) -> list[int]:
        draws = []
        for place, uniforms in enumerate(uniforms_for(turns, passes, len(starts), self._backend.device)):
            draws.append(step(tokens, starts + place, uniforms))
            tokens = draws[-1][0]
        counts = read_draws(turns, draws)
        if self._drafter:
            self._drafter.read(turns, [turn.last(LONGEST + count) for turn, count in zip(turns, counts, strict=True)])
        return counts

    def _add_branch(self, episode: Key, opening: ModelInput) -> Branch:
        runs = two_way_runs(self._model.config, opening)
        prompt = self._prompts.setdefault(opening, Branch(len(opening), None, opening.ids, 0, opening.media, runs))
        self._readers[prompt] += 1
        self._cache.reserve(prompt)
        self._branches[episode] = Branch(0, prompt)
        return self._branches[episode]

    def _reserve(self, branch: Branch, turn: Turn, ahead: int) -> None:
        branch.room = len(turn.request.context) + len(turn.tokens) + min(ahead, turn.room)
        self._cache.reserve(branch)

    def _trim(self, branch: Branch) -> None:
        branch.room = branch.known
        self._cache.reserve(branch)

    def _divide_memory(self) -> tuple[int, float]:
        return divide_memory(self._policy)

    def _make_cache(self, tokens: int) -> Cache:
        if self._needs_pages:
            return self._backend.pages(self._policy.attention_calls, tokens, self._cache_dtype)
        return self._backend.cache(self._policy.attention_calls, tokens)

    def _rows_for(self, turns: int) -> int:
        return _batch_size(self._backend, max(turns, self.forced_shape[0] if self.forced_shape else 0))

    def _reusable(self, known: Tokens, wanted: Tokens) -> int:
        return sum(takewhile(bool, map(eq, known, wanted)))

    def _keep(self, order: Sequence[Branch], counts: Sequence[int], passes: int) -> Sequence[int]:
        """Return how many tokens the cache keeps for each row, which ran so many passes and has use for its `count`."""
        return counts

    def _move_to_pages(self) -> None:
        """Prefill every episode again in a paged cache, since only that lets a picture's tokens look ahead."""
        self._needs_pages = True
        self._open_cache(self._capacity)
        for branch in _with_prompts(list(self._branches.values())):
            branch.known = 0
            self._cache.reserve(branch)
        self._unfilled = dict(self._branches)

    def _open_cache(self, tokens: int) -> None:
        self._step: Callable[..., Draws] = _step  # so that the old cache goes before the new one comes
        self._cache: Cache = None  # type: ignore[assignment]
        self._backend.end_phase()
        self._cache = self._make_cache(tokens)
        self._capacity = tokens
        limits = last_position(self._model), _batch_size(self._backend, self.most_rows)
        step = partial(_step, self._model, self._backend, self._cache, *limits)
        self._step = step if hooked(self._model) else self._backend.replayed(step)  # a replay would skip the hooks

    def _prefill(self) -> None:
        self._cache.hold()
        branches, self._unfilled = _with_prompts(list(self._unfilled.values())), {}
        for layout, stretches in self._cache.prefill(branches) if branches else ():
            with seeing(self._model, stretches, layout.ids.shape):
                run_body(self._model, layout)
        for branch in branches:
            branch.known = len(branch.tokens)


def _step(
    model: Any,
    backend: Backend,
    cache: Cache,
    last: int,
    most_rows: int,
    drawing: Drawing,
    index: Tensor,
    tokens: Tensor,
    positions: Tensor,
    uniforms: Tensor,
    shifts: Tensor | None = None,
) -> Draws:
    """Feed each row its tokens, and draw one after each of them. `shifts` has M-RoPE's for each row."""
    shifts = None if shifts is None else shifts[:, None].expand(-1, len(tokens) // len(shifts)).flatten()
    # A row that has finished runs on until the host looks, perhaps past the model's last position.
    layout = cache.step(tokens, positions.clamp(max=last), index)
    hidden = run_body(model, layout, shifts=shifts).last_hidden_state.flatten(0, 1)
    head, shape = model.get_output_embeddings(), LogitShape.of(model)
    if len(hidden) <= most_rows:
        return backend.draw(head(hidden), shape, uniforms, drawing)
    # Drafts are drawn in slices, whose logits take no more memory than a batch's without them.
    slices = zip(hidden.split(most_rows), uniforms.split(most_rows), strict=True)
    parts = [backend.draw(head(part), shape, numbers, drawing) for part, numbers in slices]
    drawn, logprobs, entropies = map(torch.cat, zip(*parts, strict=True))
    return drawn, logprobs, entropies


def _batch_size(backend: Backend, rows: int) -> int:
    return next((count for count in backend.row_counts if count >= rows), rows)


def _with_prompts(branches: Sequence[Branch]) -> list[Branch]:
    return [*dict.fromkeys(branch.prompt for branch in branches if branch.prompt), *branches]

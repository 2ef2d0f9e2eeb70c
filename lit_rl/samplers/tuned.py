"""Decoding on the tuned path, over the back end's cache."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any

from torch import Tensor, nn

from lit_rl.backends.hooks import hooked
from lit_rl.backends.protocol import Backend, Branch, Cache, Drawing, Draws, LogitShape, Tokens
from lit_rl.keys import Key
from lit_rl.models.attention import run_body, standing_in
from lit_rl.models.network import blocks_of
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.samplers.decoders import divide_memory, last_position, read_draws, uniforms_for
from lit_rl.samplers.protocol import Request
from lit_rl.samplers.turn import Turn


class TunedDecoder:
    """Prefills each distinct prompt once. A turn's first step feeds its last given token, as the others do."""

    least_rows = 0  # the start-up check raises it, to reach each fixed batch size

    def __init__(self, policy: PolicyCopy) -> None:
        self._policy, self._model, self._backend = policy, policy.model, policy.backend
        self.most_rows, memory = self._divide_memory()
        token_bytes = sum(call.key.nbytes + call.value.nbytes for call in policy.attention_calls if call.owns)
        self._budget = int(memory // token_bytes)
        self._forwards = self._backend.decoding_stand_ins(self._model, self._blocks(), policy.may_copy)
        self._last_position = last_position(self._model)
        self._branches: dict[Key, Branch] = {}
        self._open_cache(self._budget)

    @property
    def episodes(self) -> Collection[Key]:
        return self._branches.keys()

    def admit(self, request: Request) -> bool:
        opening, given = request.prompt[:-1], (request.prompt[-1], *request.context)
        others = [branch for episode, branch in self._branches.items() if episode != request.episode]
        prompts = dict.fromkeys(branch.prompt for branch in self._branches.values())
        prompt = next((old for old in prompts if old and old.tokens == opening), Branch(len(opening), tokens=opening))
        wanted = Branch(len(given) - 1 + request.sampling.max_new_tokens, prompt, given[:-1])
        size = self._cache.size(_with_prompts([*others, wanted]))
        if others and size > self._budget:
            return False
        if size > self._capacity:  # it exceeds the budget by itself
            self._branches, prompt.known = {}, 0
            self._open_cache(size)
        branch = self._branches.get(request.episode)
        if branch is None or branch.prompt is not prompt:
            self._branches[request.episode] = wanted
        else:
            branch.known = self._reusable(branch.tokens[: branch.known], wanted.tokens)
            branch.room, branch.tokens = wanted.room, wanted.tokens
        self._admitted = True
        return True

    def decode(self, turns: Sequence[Turn], steps: int) -> int:
        with standing_in(self._forwards):
            if self._admitted:
                self._prefill()
            turn_of = {self._branches[turn.request.episode]: turn for turn in turns}
            rows = self._rows_for(len(turns))
            order, index = self._cache.arrange(list(turn_of), rows)
            turns, idle = [turn_of[branch] for branch in order], [0] * (rows - len(turns))
            lasts, places = [*map(_last_token, turns)], [branch.start + branch.known for branch in order]
            tokens, positions = index.new_tensor([lasts + idle, places + idle])
            draws = []
            for step, uniforms in enumerate(uniforms_for(turns, steps, rows, self._backend.device)):
                draws.append(self._step(turns[0].drawing, tokens, positions + step, index, uniforms))
                tokens = draws[-1][0]
        counts = read_draws(turns, draws)
        for branch, turn, last, count in zip(order, turns, lasts, self._keep(order, counts, steps), strict=True):
            branch.tokens += (last, *turn.tokens[-count:-1]) if count else ()
            branch.known = len(branch.tokens)
            branch.room = branch.known if turn.stop_reason else branch.room
        return sum(counts)

    def forget(self, episode: Key) -> None:
        self._branches.pop(episode, None)

    def _divide_memory(self) -> tuple[int, float]:
        return divide_memory(self._policy)

    def _blocks(self) -> Sequence[nn.Module]:
        return blocks_of(self._model)

    def _make_cache(self, tokens: int) -> Cache:
        return self._backend.cache(self._policy.attention_calls, tokens)

    def _rows_for(self, turns: int) -> int:
        return next((count for count in self._backend.row_counts if count >= max(turns, self.least_rows)), turns)

    def _reusable(self, known: Tokens, wanted: Tokens) -> int:
        return sum(takewhile(bool, map(eq, known, wanted)))

    def _keep(self, order: Sequence[Branch], counts: Sequence[int], steps: int) -> Sequence[int]:
        """How many tokens the cache keeps for each row, which was fed `steps` of them and has use for its `count`."""
        return counts

    def _open_cache(self, tokens: int) -> None:
        self._step: Callable[..., Draws] = _step  # so that the old cache goes before the new one comes
        self._cache: Cache = None  # type: ignore[assignment]
        self._backend.end_phase()
        self._cache, self._capacity = self._make_cache(tokens), tokens
        step = partial(_step, self._model, self._backend, self._cache, self._last_position)
        self._step = step if hooked(self._model) else self._backend.replayed(step)  # a replay would skip the hooks

    def _prefill(self) -> None:
        branches = _with_prompts(list(self._branches.values()))
        self._cache.hold(branches)
        for layout in self._cache.prefill(branches):
            run_body(self._model, layout)
        for branch in branches:
            branch.known = len(branch.tokens)
        self._admitted = False


def _step(
    model: Any,
    backend: Backend,
    cache: Cache,
    last: int,
    drawing: Drawing,
    tokens: Tensor,
    positions: Tensor,
    index: Tensor,
    uniforms: Tensor,
) -> Draws:
    # A row that has finished runs on until the host looks, perhaps past the model's last position.
    hidden = run_body(model, cache.step(tokens, positions.clamp(max=last), index)).last_hidden_state.flatten(0, 1)
    return backend.draw(model.get_output_embeddings()(hidden), LogitShape.of(model), uniforms, drawing)


def _with_prompts(branches: list[Branch]) -> list[Branch]:
    return [*dict.fromkeys(branch.prompt for branch in branches if branch.prompt), *branches]


def _last_token(turn: Turn) -> int:
    return (turn.tokens or turn.request.context or turn.request.prompt)[-1]

"""TextArena's games."""

import random
from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import cloudpickle

from lit_rl.envs.adapters import Choices, opening, options_by_name, seed_of
from lit_rl.envs.process import seed_globals
from lit_rl.envs.protocol import StepResult
from lit_rl.errors import LitRLError, did_you_mean, import_extra, require, summarise
from lit_rl.types import Message, StopReason

# TextArena has no common way to ask how far a game has got. Its games use these methods at their own turn limits.
PROGRESS = "_get_percentage_completion", "_calculate_progress", "_progress"
SILENT_WRAPPERS = "GameMessages", "GameBoard"  # wrappers whose names begin so hide what the players write


class TextArena:
    """An `environment` that plays TextArena's games, each in a process of its own, as they draw from `random` itself.

    The game's reward lands on the last turn. If a limit ends a one-player game first, the reward is the game's own
    measure of progress, where it has one. The policy reads what is new in each turn, which includes an opponent's words
    unless the game's wrappers hide them. Games for more than two players are refused. A client can't be sent to the
    game's process, so give a hosted opponent as `lambda seen: OpenRouterAgent(name)(seen)`.

    In `environments`, a reward function gets the `name`, the `game` and the policy's `player`. Word games download
    lists through NLTK, a few games ask a hosted model, and the tests leave both kinds out.

    Args:
        games: A game's id, a list of ids to draw from, or a dict from ids to their options.
        opponent: For two-player games, a function from all that the other player has seen to its move. It runs in the
            game's process. The seed decides who moves first.
    """

    own_process = True
    usual_turns = 100  # a game has its own limit, and few can be won in the 8 turns that other environments get

    def __init__(self, games: Choices, opponent: Callable[[str], str] | None = None) -> None:
        self.games, self.opponent = games, opponent
        registry = import_extra("textarena.envs.registration", "textarena").ENV_REGISTRY
        try:
            cloudpickle.dumps(opponent)
        except Exception as error:
            raise LitRLError(
                f"The opponent can't be sent to the games' processes ({error}). If it holds a client, as TextArena's "
                "hosted agents do, pass a function that makes the agent and calls it."
            ) from error
        self._specs = []
        for name, options in options_by_name(games, "games").items():
            require(name in registry, f"TextArena has no game {name!r}.{did_you_mean(name, registry)}")
            spec = replace(registry[name], kwargs=registry[name].kwargs | options)
            state = random.getstate()
            try:
                if isinstance(spec.entry_point, str):  # imported once, and not by each episode's process
                    spec.entry_point = resolve_name(spec.entry_point)
                spec.make().reset(num_players=2 if opponent else 1)
            except Exception as error:
                raise LitRLError(
                    f"The game {name!r} can't start with {'two players' if opponent else 'one player'} "
                    f"({summarise(error)}). Check its options, and give an opponent only to two-player games."
                ) from error
            finally:
                random.setstate(state)
            self._specs.append(spec)

    def __call__(self) -> "Match":
        return Match(self._specs, self.opponent)


class Match:
    """One episode. `game` is TextArena's object without its wrappers, in which the policy is `player`."""

    own_process = True
    reads_reasoning = False  # a game takes the first move that it finds

    def __init__(self, specs: list[Any], opponent: Callable[[str], str] | None) -> None:
        self._specs, self._opponent = specs, opponent

    def reset(self, row: dict[str, Any], seed: int) -> list[Message]:
        seed = seed_of(row, seed)
        # A game seeds `random` with `seed`, so the same draws here would tie its deal to the choice of game and side.
        draw = random.Random(f"game {seed}")
        seed_globals(draw.getrandbits(32))
        players = 2 if self._opponent else 1
        spec = draw.choice(self._specs)
        self.name = spec.id
        self.player = draw.randrange(players)
        self.game = self._wrapped = spec.make()
        wrappers = spec.default_wrappers or ()
        silent = any(wrapper.__name__.startswith(SILENT_WRAPPERS) for wrapper in wrappers)
        self._unheard = range(players) if silent else [self.player]
        for wrapper in wrappers:
            self._wrapped = wrapper(self._wrapped)
        self._wrapped.reset(num_players=players, seed=seed)
        require(not self._let_opponent_move(), "The opponent ended the game before the policy's first move. Mend it.")
        return opening(row, self._news())

    def step(self, text: str) -> StepResult:
        done, _ = self._wrapped.step(text)
        if not (done or self._let_opponent_move()):
            return StepResult(self._news())
        rewards, outcomes = self._wrapped.close()
        last_words = f"{self._news()}\n{outcomes[self.player].get('reason') or ''}".strip()
        reward = (rewards or {}).get(self.player)
        # At an invalid move, some games swap their reason and their partial credit.
        return StepResult(last_words, self._progress() if isinstance(reward, str) else reward, done=True)

    def reward_at_limit(self, reason: StopReason) -> float | None:
        return self._progress()

    def _progress(self) -> float | None:
        name = next((name for name in PROGRESS if hasattr(self.game, name)), None)
        return getattr(self.game, name)() if name and not self._opponent else None

    def _let_opponent_move(self) -> bool:
        """Play the opponent's moves until it is the policy's turn, and return whether they ended the game."""
        done = False
        while self._opponent and not done and self.game.state.current_player_id != self.player:
            done, _ = self._wrapped.step(self._opponent(self._wrapped.get_observation()[1]))
        return done

    def _news(self) -> str:
        """Return what is new, without the policy's own moves. TextArena's wrappers repeat the whole game each turn."""
        state = self.game.state
        news, state.observations[self.player] = state.observations[self.player], []
        return "\n".join(
            f"[{state.role_mapping.get(sender, f'Player {sender}')}] {text}" if sender == 1 - self.player else text
            for sender, text, kind in news
            # Some games record the player's move with its arguments out of order, which puts a number for the text.
            if isinstance(text, str) and not (sender in self._unheard and kind.name == "PLAYER_ACTION")
        )

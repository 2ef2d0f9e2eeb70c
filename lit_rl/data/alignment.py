"""Puts step rewards on their turns, whether an environment, a reward function or a recorded file gave them.

    turn indices    0       "tool"   "turn_1"          2
    step outputs    0: 0.25          "turn_1": 0.75           "2": 1.0
    step rewards    0.25    None     0.75              None   (unmatched, since "2" is not 2)

`Episode.action_rewards` then puts each turn's reward on the turn's last token.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from lit_rl.errors import require, warn
from lit_rl.types import Episode, EvaluateResult, Step, StepOutput, TurnIndex


def align_step_rewards(
    steps: Sequence[Step],
    step_outputs: Sequence[StepOutput] | None,
    episode: str = "an episode",
    weight: float = 1.0,
) -> tuple[tuple[Step, ...], int]:
    """Add each step output's reward to the turn that it names.

    Args:
        steps: An episode's turns.
        step_outputs: Objects with a `step_index` and a `base_reward`.
        episode: What an error calls the episode.
        weight: Multiplies each reward.

    Returns:
        The steps, changed only in `reward` and only where an output named them, and how many outputs named no turn.
    """
    rewards = _match(steps, step_outputs or (), episode)
    return _add(steps, rewards, weight), len(step_outputs or ()) - len(rewards)


def add_reward(
    episode: Episode, name: str, result: EvaluateResult | None, *, weight: float = 1.0, score_weight: float = 1.0
) -> Episode:
    """Add one reward's verdict to an episode. `None` drops the term.

    `episode.rewards[name]` becomes that reward's total before `weight`, so the episode's total reward is always the
    weighted sum of `episode.rewards`.
    """
    if result is None:
        return replace(episode, rewards={**episode.rewards, name: None})
    outputs = result.step_outputs or ()
    rewards = _match(episode.steps, outputs, f"the episode of sample {episode.sample.id!r} (reward {name!r})")
    score = score_weight * result.score
    return replace(
        episode,
        steps=_add(episode.steps, rewards, weight),
        score=(episode.score or 0.0) + weight * score,
        rewards={**episode.rewards, name: score + sum(rewards.values())},
        unmatched=episode.unmatched + len(outputs) - len(rewards),
    )


def _match(steps: Sequence[Step], outputs: Sequence[StepOutput], episode: str) -> dict[TurnIndex | None, float]:
    """Return the rewards of the outputs that name a turn, by turn index."""
    turns = Counter(step.turn_index for step in steps if step.turn_index is not None)
    for index, count in Counter(output.step_index for output in outputs).items():
        require(count == 1, f"In {episode}, {count} step outputs have step_index {index!r}. Give a turn at most one.")
        require(turns[index] <= 1, f"In {episode}, {turns[index]} turns have the id {index!r}. Give each its own.")
    rewards: dict[TurnIndex | None, float] = {o.step_index: o.base_reward for o in outputs if o.step_index in turns}
    if len(rewards) < len(outputs):
        warn(
            "Some step outputs name no turn, so their rewards are left out (train/unmatched_steps counts them). "
            'A step_index must equal the turn\'s id, or else its place among the assistant turns from 0; 0 is not "0".'
        )
    return rewards


def _add(steps: Sequence[Step], rewards: dict[TurnIndex | None, float], weight: float) -> tuple[Step, ...]:
    return tuple(
        replace(step, reward=(step.reward or 0.0) + weight * rewards[step.turn_index])
        if step.turn_index in rewards
        else step
        for step in steps
    )

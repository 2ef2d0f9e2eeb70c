"""The doctor's verdicts on the rewards: a reference should pass, and an empty or a wrong answer should not."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from math import ceil, inf
from statistics import fmean

from lit_rl.cli.doctor.answers import BARE, Answer, Examiner, TooSlow, Tried, quote
from lit_rl.cli.doctor.checks import Finding
from lit_rl.cli.doctor.task import STAGES, split_name
from lit_rl.data import RLDataModule
from lit_rl.data.datamodule import Stage
from lit_rl.modules.base import RLModule
from lit_rl.modules.checks import check_rewards
from lit_rl.rewards import Classifier, Reward, RewardError, answers, form, overlap
from lit_rl.rewards.arguments import TrainerState
from lit_rl.rollout.passing import PassReward, passing_bar
from lit_rl.rollout.rewarding import rewarders_for

FREE_ROWS, PAID_ROWS = 1000, 16  # Any function but our own answer checkers may be a paid judge.
SECONDS_A_REWARD = 20
ROUNDING = 1e-6
BY_CHANCE = 0.1  # This share of other rows' references may be right for a row too.

Places = list[tuple[Stage, str | None]]


def reward_findings(module: RLModule, data: RLDataModule, max_steps: int, rows: int | None) -> Iterator[Finding]:
    """Judge each reward on `rows` rows in all, from the sources that it scores."""
    settings = module.settings
    if not data.read_so_far("train") or (data.has_data("val") and not (data.val_split or data.read_so_far("val"))):
        yield Finding("They were not tried, as the data was not read", skipped=True)
        return
    stages = list(filter(data.has_data, STAGES))
    rewarders = rewarders_for(stages, module.rewards, module.val_metrics, data, settings.environment is not None)
    check_rewards(rewarders, data, settings)
    if settings.environment is not None:
        yield Finding(
            "They were not tried, as only a policy can play the environment. Use `lit-rl validate`", skipped=True
        )
        return
    places: dict[Reward, Places] = defaultdict(list)
    bars = {}
    for stage in stages:
        for source, split in data.splits(stage).items():
            terms = rewarders[stage].by_source[source].terms
            if split.recordings or not terms:
                yield Finding(f"{split_name(stage, source)} is skipped, as no reward function scores its own answers")
                continue
            for reward in terms.values():
                places[reward].append((stage, source))
                bars[reward] = _bar(reward, settings.pass_reward, alone=len(terms) == 1)
    for reward, where in places.items():
        if reason := "--reward_rows is 0" if rows == 0 else _reason_to_skip(reward):
            yield Finding(f"{reward.name} is skipped, as {reason}", skipped=True)
        else:
            yield from _examine(reward, bars[reward], where, data, TrainerState(0, max_steps, 0), rows)


def _bar(reward: Reward, pass_reward: PassReward, alone: bool) -> float:
    """Return the unweighted score at which a reward passes. A number as `pass_reward` is for the weighted total."""
    if alone and isinstance(pass_reward, int | float) and reward.weight > 0:
        return pass_reward / reward.weight
    return passing_bar(pass_reward, reward.name)


def _reason_to_skip(reward: Reward) -> str | None:
    if isinstance(reward.function, Classifier):
        return "it is a model, which would have to be loaded"
    if reward.per_group or reward.whole_batch:
        return "it compares completions with each other"
    if inspect.getmodule(reward.function) is form:
        return "it judges a completion's form, which a reference need not have"
    return None if reward.weight > 0 else "its weight is not above 0"


def _examine(
    reward: Reward, bar: float, places: Places, data: RLDataModule, state: TrainerState, rows: int | None
) -> Iterator[Finding]:
    seconds = inf if rows else SECONDS_A_REWARD
    rows = rows or (FREE_ROWS if inspect.getmodule(reward.function) in (answers, overlap) else PAID_ROWS)
    examiner = Examiner(reward, bar - ROUNDING, state)
    arguments = inspect.signature(reward.function).parameters.keys()
    with closing(examiner.rewards):
        for stage, source in places:
            split, title = data.splits(stage)[source], f"{reward.name} on {split_name(stage, source)}"
            try:
                tried = examiner.try_rows(split, source, ceil(rows / len(places)), seconds / len(places))
            except RewardError as error:
                yield Finding(f"{title} would stop the run. {error}", False)
                continue
            except TooSlow as error:
                cure = "If it can hang, give its Reward a timeout"
                yield Finding(f"{title} is left untried, as {error}. {cure}", skipped=True)
                return
            wrapped = f", with answers written as {examiner.form!r}" * (examiner.form not in ("", BARE))
            share = f"{len(tried):,} of {len(split.rows):,} rows"
            yield Finding(f"{title}: tried {share}{wrapped}. The pass mark is {bar:g}")
            named = arguments & {"references", *split.prompts.samples.reference_columns}
            yield from _verdicts(tried, bar - ROUNDING, reads_references=bool(named))


def _verdicts(tried: list[Tried], bar: float, reads_references: bool) -> Iterator[Finding]:
    """Fault only what would teach the wrong thing. A reward that merely passes at another score gets a note."""
    scored = [row for row in tried if max(_scores(row)) > -inf]
    if len(scored) < len(tried):
        sound = False if reads_references and not scored else None
        first = next(row for row in tried if max(_scores(row)) == -inf)
        yield Finding(f"It gives no score on {len(tried) - len(scored):,} rows, such as {first.where}", sound)
    rows = [row for row in scored if row.right]
    if len(rows) < len(scored):
        bare = [row for row in scored if not row.right]
        empty = sum(_score(row.empty) >= bar for row in bare)
        wrong = sum(_score(row.wrong) >= bar for row in bare)
        yield Finding(
            f"No right answer was tried on {len(bare):,} rows, which have no reference. If a column holds it, set "
            f"data.reference_column. An empty answer passes on {empty:,} of them, and nonsense on {wrong:,}",
            skipped=True,
        )
    if not rows:
        return
    right, empty_ones, wrong_ones = zip(*map(_scores, rows), strict=True)
    means = f"References average {_mean(right)}, empty answers {_mean(empty_ones)} and wrong ones {_mean(wrong_ones)}"
    if not reads_references and 2 * sum(a >= bar > b for a, b in zip(right, wrong_ones, strict=True)) < len(rows):
        yield Finding(f"It names no reference and doesn't single them out, so it may judge something else. {means}")
        return

    # Each list has the rows at which one kind of answer is on the wrong side both of the bar and of another kind.
    failed = [(r, r.right) for r in rows if bar > _score(r.right) <= max(_score(r.empty), _score(r.wrong))]
    empties = [(r, r.empty) for r in rows if _score(r.empty) >= max(bar, _score(r.right))]
    wrongs = [(r, r.wrong) for r in rows if _score(r.wrong) >= max(bar, _score(r.right))]
    if failed:
        cure = "Mend the rows or the reward, or set reference_column"
        yield Finding(f"The reference doesn't pass on {_some(failed, rows)}. {cure}", False)
    if empties:
        yield Finding(f"An empty answer passes on {_some(empties, rows)}. The policy would learn to give none", False)
    if len(wrongs) >= min(2, len(rows)) and len(wrongs) > BY_CHANCE * len(rows):
        yield Finding(f"A wrong answer passes on {_some(wrongs, rows)}. Make the reward stricter", False)
    elif wrongs:
        yield Finding(f"Another row's reference passes on {_some(wrongs, rows)}. See whether it is right there too")
    if failed or empties or wrongs:
        return
    if min(right) >= bar > max(empty_ones + wrong_ones):
        yield Finding("Every reference passes, and no empty or wrong answer does", True)
    else:
        yield Finding(f"{means}, which that score doesn't divide. For pass rates to mean much, set pass_reward")


def _score(answer: Answer | None) -> float:
    return -inf if answer is None or answer.score is None else answer.score


def _scores(row: Tried) -> tuple[float, float, float]:
    return _score(row.right), _score(row.empty), _score(row.wrong)


def _mean(scores: Sequence[float]) -> str:
    known = [score for score in scores if score > -inf]
    return f"{fmean(known):.3g}" if known else "no score"


def _some(found: Sequence[tuple[Tried, Answer | None]], rows: list[Tried]) -> str:
    row, answer = found[0]
    assert answer is not None
    score = "no score" if answer.score is None else f"{answer.score:g}"
    return f"{len(found):,} of {len(rows):,} rows, such as {row.where}, where {quote(answer.text)} gets {score}"

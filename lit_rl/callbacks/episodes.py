"""Saving episodes as JSON Lines."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from transformers import PreTrainedTokenizerBase

from lit_rl.errors import LitRLError, require
from lit_rl.runs import atomic, journal
from lit_rl.runs.failures import failures_of
from lit_rl.runs.folder import RunFolder
from lit_rl.runs.mirror import mirrored
from lit_rl.types import Episode, Message, Picture, Rollout, pictures_in

INCOMPLETE = "\ufffd"  # what a part of a character decodes to
FAILURES_AT_ONCE = 2  # of one kind
EARLY_FAILURES = 20  # of one kind, after which it is saved only as often as groups are
THUMBNAIL = 384  # pixels on its longer side
LONGEST_BYTES = 256  # that are written out
DATA_URL = re.compile(rf"data:image/[\w+.-]+;base64,\S{{{LONGEST_BYTES}}}")


class EpisodeLog(Callback):
    """Save some training episodes to `episodes.jsonl`, token by token, for `lit-rl report` or your own tools.

    It also saves some episodes of each kind of failure, at whatever step or validation they occur. A picture is written
    as `{"hash": ...}`, and its thumbnail is saved once, as `thumbnails/<hash>.jpg`.

    Args:
        every_n_steps: How often to save. The first and the last step are always saved.
        episodes: Save whole groups, those whose rewards differ most first, until there are this many episodes.
            `None` saves the whole rollout.
        folder: Where to write, which may be a URL. `None` is the run's folder.
    """

    def __init__(self, every_n_steps: int = 10, episodes: int | None = 4, folder: str | Path | None = None) -> None:
        require(every_n_steps >= 1, f"EpisodeLog's every_n_steps must be at least 1, not {every_n_steps}.")
        require(episodes is None or episodes >= 1, f"EpisodeLog's episodes must be at least 1 or None, not {episodes}.")
        self.every_n_steps = every_n_steps
        self.episodes = episodes
        self.folder = folder
        self._unsaved: tuple[Rollout, list[int]] | None = None  # the last step, and which of its episodes are saved
        self._kept: dict[tuple[str, str], list[int]] = defaultdict(list)  # saved failures' steps, by stage and kind
        self._before_training: list[dict[str, Any]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.folder:
            RunFolder(mirrored(self.folder)).fetch()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unsaved = None
        self._kept.clear()
        self._before_training = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            path = self._run(trainer).episodes
            if trainer.global_step == 0:
                journal.set_aside(path)
            journal.rewind(path, trainer.global_step)
            for record in journal.read(path):
                self._note(record)
            if self._before_training:
                journal.append(path, self._before_training)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if not trainer.is_global_zero:
            return
        rollout = outputs["rollout"]
        due = trainer.global_step in (1, trainer.max_steps) or trainer.global_step % self.every_n_steps == 0
        groups = informative(rollout.episodes, self.episodes) if due else []
        self._save(trainer, pl_module, rollout, groups)
        self._unsaved = rollout, groups + self._save_failures(trainer, pl_module, rollout, "train", but=groups)
        if dropped := [episode for episode in outputs.get("dropped", ()) if failures_of(vars(episode))]:
            self._save_failures(trainer, pl_module, Rollout.from_episodes(dropped), "train")

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if trainer.is_global_zero and trainer.state.fn == "fit" and isinstance(outputs, dict) and "rollout" in outputs:
            self._save_failures(trainer, pl_module, outputs["rollout"], "val")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._unsaved:
            (rollout, saved), self._unsaved = self._unsaved, None
            rest = [index for index in informative(rollout.episodes, self.episodes) if index not in saved]
            self._save(trainer, pl_module, rollout, rest)

    def _run(self, trainer: Trainer) -> RunFolder:
        return RunFolder(mirrored(self.folder)) if self.folder else RunFolder.of_trainer(trainer) or RunFolder(".")

    def _save_failures(
        self, trainer: Trainer, module: LightningModule, rollout: Rollout, stage: str, but: Collection[int] = ()
    ) -> list[int]:
        """Save the episodes that failed in a way of which more are wanted, and return their indices."""
        step, saved = trainer.global_step, []

        def wanted(kind: str) -> bool:
            steps = self._kept[stage, kind]
            earlier = bisect_left(steps, step)
            waited = earlier < EARLY_FAILURES or step - steps[earlier - 1] >= self.every_n_steps
            return waited and len(steps) - earlier < FAILURES_AT_ONCE

        for index, episode in enumerate(rollout.episodes):
            if index not in but and any(map(wanted, failures_of(vars(episode)))):
                self._save(trainer, module, rollout, [index], failed_in=stage)
                saved.append(index)
        return saved

    def _save(self, trainer: Trainer, module: Any, rollout: Rollout, indices: list[int], **marks: str) -> None:
        records = [
            {"step": trainer.global_step, **marks, **_token_record(rollout, i, module.tokenizer)} for i in indices
        ]
        for record in records:
            self._note(record)
        for index in indices:
            _save_thumbnails(rollout.episodes[index], self._run(trainer))
        if trainer.sanity_checking:  # The file may still be an earlier run's.
            self._before_training += records
        elif records:
            journal.append(self._run(trainer).episodes, records)

    def _note(self, record: Mapping[str, Any]) -> None:
        for kind in failures_of(record):
            self._kept[record.get("failed_in", "train"), kind].append(record["step"])


def _save_thumbnails(episode: Episode, run: RunFolder) -> None:
    shown = episode.prompt, *(step.observation for step in episode.steps), episode.final_observation
    for picture in {picture for messages in shown for picture in pictures_in(messages)}:
        if not (path := run.thumbnail(_name_of(picture))).exists():
            with suppress(LitRLError), atomic.writing(path) as file:  # Nothing has decoded a last reply's picture yet.
                file.write(picture.encoded(THUMBNAIL))


def _name_of(picture: Picture) -> str:
    return f"{picture.digest:016x}"


def printed_content(message: Message) -> str:
    """Return a message's content as text, with each picture's name in its place."""
    if not pictures_in([message]):
        return str(message.get("content"))
    parts = message["content"]
    return "".join(f"[picture {_name_of(part['image'])}]" if "image" in part else part["text"] for part in parts)


def informative(episodes: Sequence[Episode], count: int | None) -> list[int]:
    """Return the indices of whole groups, by falling spread of reward, until there are `count` or more."""
    groups = defaultdict(list)
    for index, episode in enumerate(episodes):
        groups[episode.group].append(index)

    def spread(group: list[int]) -> float:
        rewards = [reward for index in group if (reward := episodes[index].total_reward) is not None]
        return max(rewards) - min(rewards) if rewards else -1.0

    chosen: list[int] = []
    for group in sorted(groups.values(), key=spread, reverse=True):
        if count is None or len(chosen) < count:
            chosen += group
    return chosen


def episode_record(episode: Episode) -> dict[str, Any]:
    """Return an episode as plain JSON values. A turn's `observation` is the reply before it, so the first has none."""
    turns = [
        {
            "turn_id": step.turn_index,
            **({} if step.parent is None else {"parent": step.parent}),
            "observation": step.observation if place else None,
            "action": step.action,
            "message": step.message or None,
            "reward": step.reward,
            "stop_reason": step.stop_reason,
            "length": len(step.action_ids),
        }
        for place, step in enumerate(episode.steps)
    ]
    return _plain(
        {
            "id": episode.sample.id,
            **({"source": episode.sample.source} if episode.sample.source else {}),
            "group": episode.group,
            "prompt": episode.prompt,
            "completion": episode.steps[-1].action if episode.steps else "",
            "reward": episode.total_reward,
            "rewards": episode.rewards,
            "stop_reason": episode.stop_reason,
            "truncated": episode.truncated,
            "turns": turns,
            "final_observation": episode.final_observation,
            "references": episode.sample.references,
            "metadata": episode.sample.metadata,
            "extras": episode.extras,
            "error": episode.error,
            "forfeited": episode.forfeited,
            "reward_failures": episode.reward_failures,
        }
    )


def _token_record(rollout: Rollout, index: int, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Return `episode_record`, with the rollout's numbers for each turn and token."""
    episode = rollout.episodes[index]
    own = rollout.select([index])
    flat, counted = own.flat, bool(own.scored)
    columns = {"entropy": flat.entropy.tolist(), "reward": episode.action_rewards}
    if counted:
        if flat.ref_logprobs is not None:
            columns["kl"] = (flat.logprobs - flat.ref_logprobs).tolist()
        if flat.advantages is not None and episode.score is not None:
            columns["advantage"] = flat.advantages.tolist()
        if flat.values is not None:
            columns["value"] = flat.values.tolist()
    columns = {name: [float(f"{x:.5g}") for x in column] for name, column in columns.items()}
    threshold = _threshold(rollout)
    if counted and threshold is not None:
        columns["above_threshold"] = (flat.entropy >= threshold).tolist()

    record = episode_record(episode)
    record["entropy_threshold"] = threshold
    if episode.hint_ids:
        record["hint"] = "".join(token_pieces(tokenizer, episode.hint_ids))
    start = 0
    for turn, step in zip(record["turns"], rollout.steps(index), strict=True):
        end = start + len(step.action_ids)
        tokens = {"id": step.action_ids, "text": token_pieces(tokenizer, step.action_ids)}
        tokens |= {name: column[start:end] for name, column in columns.items()}
        turn |= {"value": step.value, "advantage": step.advantage, "tokens": tokens}
        start = end
    return _plain(record)


def token_pieces(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> list[str]:
    """Return the text that each token adds. A character spread over several tokens goes to the last of them."""

    def decode(start: int, end: int) -> str:
        return str(tokenizer.decode(list(ids[start:end]), clean_up_tokenization_spaces=False))

    # Decoding starts one whole piece back, since a token's leading space can depend on what precedes it.
    pieces: list[str] = []
    start = whole = shown = 0
    for end in range(1, len(ids) + 1):
        text = decode(start, end)
        pieces.append((text if end == len(ids) else text.rstrip(INCOMPLETE))[shown:])
        shown += len(pieces[-1])
        if not text.endswith(INCOMPLETE):
            start, whole = whole, end
            shown = len(decode(start, end))
    return pieces


def _threshold(rollout: Rollout) -> float | None:
    """Return the entropy threshold, unless every token reaches it, as when `top_entropy_fraction` is off."""
    flat, threshold = rollout.flat, rollout.entropy_threshold
    return threshold if threshold is not None and (flat.mask & (flat.entropy < threshold)).any() else None


def _plain(value: Any) -> Any:
    """Make strict JSON from anything that a data column or `log_extra` may hold, but without pixels."""
    if isinstance(value, Picture):
        return {"hash": _name_of(value)}
    if (isinstance(value, bytes) and len(value) > LONGEST_BYTES) or (isinstance(value, str) and DATA_URL.match(value)):
        return f"<{len(value):,} bytes>"
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):  # arrays, tensors and NumPy's scalars
        return _plain(value.tolist())
    if isinstance(value, float):
        return value if isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)

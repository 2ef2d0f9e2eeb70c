"""Sending sample completions to the loggers."""

import re
from collections.abc import Sequence
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger

from lit_rl.callbacks.episodes import informative, printed_content
from lit_rl.errors import printable, require
from lit_rl.runs.failures import failures_of
from lit_rl.types import NO_PARENT, Episode, Prompt


class SampleLog(Callback):
    """Send a few episodes, as text, to TensorBoard, MLflow and Weights & Biases. Other loggers are passed over.

    They are logged as `samples/train` and `samples/val`: in TensorBoard's Text tab, as MLflow's artifacts, and as a
    table in Weights & Biases, which is untested.

    Args:
        every_n_steps: How often to send training episodes. The first step's are always sent, and so are the first
            episodes of each validation.
        episodes: How many to send each time.
    """

    def __init__(self, every_n_steps: int = 10, episodes: int = 4) -> None:
        require(every_n_steps >= 1, f"SampleLog's every_n_steps must be at least 1, not {every_n_steps}.")
        require(episodes >= 1, f"SampleLog's episodes must be at least 1, not {episodes}.")
        self.every_n_steps = every_n_steps
        self.episodes = episodes

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if trainer.global_step == 1 or trainer.global_step % self.every_n_steps == 0:
            episodes = outputs["rollout"].episodes
            self._send(trainer, "samples/train", [episodes[index] for index in informative(episodes, self.episodes)])

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        if batch_idx == 0:
            self._send(trainer, "samples/val", outputs["rollout"].episodes)

    def _send(self, trainer: Trainer, tag: str, episodes: Sequence[Episode]) -> None:
        if not trainer.is_global_zero:
            return
        step = trainer.global_step
        texts = [_transcript(episode) for episode in episodes[: self.episodes]]
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_text(tag, "\n\n".join(map(_code_block, texts)), step)
            elif isinstance(logger, MLFlowLogger):
                logger.experiment.log_text(logger.run_id, "\n\n".join(texts), f"{tag}/{step:06d}.txt")
            elif isinstance(logger, WandbLogger):
                logger.log_text(tag, columns=["episode"], data=[[text] for text in texts], step=step)


def _transcript(episode: Episode) -> str:
    reward = "unscored" if episode.total_reward is None else f"reward {episode.total_reward:.4g}"
    lines = [f"=== sample {episode.sample.id}, {reward}, ended by {episode.stop_reason}"]
    lines += _messages(episode.prompt, "prompt")
    for place, step in enumerate(episode.steps):
        if step.parent is not None:
            lines.append("--- a new context" if step.parent == NO_PARENT else f"--- continuing turn {step.parent}")
        if place:
            lines += _messages(step.observation, "environment")
        hint = f", its first {len(episode.hint_ids)} tokens given" if episode.hint_ids and not place else ""
        reward = "" if step.reward is None else f", reward {step.reward:.4g}"
        lines.append(f"[policy{hint}{reward}] {step.action}")
    if episode.final_observation:
        lines += _messages(episode.final_observation, "environment")
    lines += [f"[failure: {kind}] {reason}" for kind, reason in failures_of(vars(episode)).items()]
    return printable("\n".join(lines))


def _messages(prompt: Prompt, role: str) -> list[str]:
    if isinstance(prompt, str):
        return [f"[{role}] {prompt}"]
    return [f"[{message.get('role')}] {printed_content(message)}" for message in prompt]


def _code_block(text: str) -> str:
    """Keep text literal in TensorBoard's Markdown, with a fence that is longer than any in the text."""
    fence = "```" + max(re.findall("`+", text), key=len, default="")
    return f"{fence}\n{text}\n{fence}"

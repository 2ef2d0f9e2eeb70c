"""Reads files of prompts or recorded episodes, and makes batches of them."""

from lit_rl.data.alignment import align_step_rewards
from lit_rl.data.datamodule import RLDataModule
from lit_rl.data.mixture import DataSource
from lit_rl.data.recorded import RecordedBatch

__all__ = ["DataSource", "RLDataModule", "RecordedBatch", "align_step_rewards"]

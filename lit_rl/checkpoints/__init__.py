"""What a checkpoint holds, how it reaches the disk, and how it becomes a Hugging Face folder."""

from lit_rl.checkpoints.exporting import export
from lit_rl.checkpoints.resuming import find_last_checkpoint

__all__ = ["export", "find_last_checkpoint"]

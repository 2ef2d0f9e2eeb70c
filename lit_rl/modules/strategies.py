"""What the modules need from a Trainer's strategy and precision."""

import torch
from lightning import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def autocast_dtype(trainer: Trainer) -> torch.dtype | None:
    return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(str(trainer.precision))


def compute_dtype(trainer: Trainer, model: nn.Module) -> torch.dtype:
    """Return the type of the model's products, even before Lightning casts it. A frozen base may be in 16 bits."""
    cast = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(str(trainer.precision))
    halves = (weight.dtype for weight in model.parameters() if weight.itemsize == 2)
    return autocast_dtype(trainer) or cast or next(halves, torch.float32)


def shards(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, ModelParallelStrategy)


def sharding_mesh(trainer: Trainer) -> DeviceMesh | None:
    """Return a mesh of all ranks, if they shard. The strategy's own is ignored, as by default it is tensor-parallel."""
    if not shards(trainer):
        return None
    return init_device_mesh(trainer.strategy.root_device.type, (trainer.world_size,))

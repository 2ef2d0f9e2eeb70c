"""What the modules need from a Trainer's strategy and precision."""

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lit_rl.errors import require, warn
from lit_rl.integration.strategy import has_static_graph

UNSUPPORTED = "The strategy {} is not supported. To shard, use ModelParallelStrategy (FSDP2): -c configs/fsdp2.yaml."


def check_strategy_name(name: str) -> None:
    """For a config's name or class path, since without a GPU these strategies fail before a Trainer exists."""
    require(not name.rpartition(".")[2].lower().startswith(("fsdp", "deepspeed")), UNSUPPORTED.format(name))


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    require(not isinstance(strategy, FSDPStrategy | DeepSpeedStrategy), UNSUPPORTED.format(type(strategy).__name__))
    require(
        not has_static_graph(strategy),
        "DDP can't accumulate micro-batches with static_graph. Remove it from the strategy.",
    )
    if trainer.precision in ("bf16-true", "16-true"):
        warn(f"{trainer.precision} keeps weights in 16 bits, which rounds small updates away. Use bf16-mixed.")


def check_optimization(trainer: Trainer) -> None:
    require(not trainer.gradient_clip_val, "Set the module's max_grad_norm instead of the Trainer's gradient_clip_val.")
    require(
        trainer.accumulate_grad_batches == 1,
        "Gradients accumulate by themselves. Remove accumulate_grad_batches, raise the data's batch_size, and bound "
        "memory with the module's micro_batch_tokens.",
    )


def autocast_dtype(trainer: Trainer) -> torch.dtype | None:
    return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(str(trainer.precision))


def compute_dtype(trainer: Trainer, model: nn.Module) -> torch.dtype:
    """The type of the model's products, also before Lightning has cast it. A frozen base may be in 16 bits anyway."""
    cast = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(str(trainer.precision))
    halves = (weight.dtype for weight in model.parameters() if weight.itemsize == 2)
    return autocast_dtype(trainer) or cast or next(halves, torch.float32)


def shards(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, ModelParallelStrategy)


def sharding_mesh(trainer: Trainer) -> DeviceMesh | None:
    """All ranks, under `ModelParallelStrategy`. Its own mesh is ignored, as by default that is tensor-parallel."""
    if not shards(trainer):
        return None
    return init_device_mesh(trainer.strategy.root_device.type, (trainer.world_size,))

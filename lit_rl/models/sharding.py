"""FSDP2: each rank keeps a slice of every weight."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor


def shard(
    root: nn.Module,
    blocks: Sequence[nn.Module],
    mesh: DeviceMesh,
    autocast: torch.dtype | None,
    fetch: Callable[[str, Tensor], Tensor],
) -> None:
    """Shard in place. Calls must then go through `root`, equally often on every rank.

    `fetch` gives a weight's whole value on the device. It is asked a block at a time, so no rank needs more at once.
    """
    names = {id(weight): name for name, weight in root.named_parameters()}

    def fill(unit: nn.Module) -> nn.Module:
        fetched: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
        for module in unit.modules():
            for own_name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if not is_sharded(weight):
                    if weight not in fetched:
                        fetched[weight] = nn.Parameter(fetch(names[id(weight)], weight), weight.requires_grad)
                    setattr(module, own_name, fetched[weight])
        return unit

    # Blocks are gathered already cast. Autocast's own casts would stay whole on every rank until backward.
    precision = MixedPrecisionPolicy(param_dtype=autocast, reduce_dtype=autocast and torch.float32)
    for block in reversed(blocks):  # inner ones first
        fully_shard(fill(block), mesh=mesh, mp_policy=precision)
    fully_shard(fill(root), mesh=mesh, reshard_after_forward=True)  # so that between calls every weight is its shard


def from_first_rank(weight: Tensor, device: torch.device) -> Tensor:
    """Broadcast rank 0's value of a weight. Every rank must call this, and the others' weights may be empty."""
    first = dist.get_rank() == 0
    value = weight.detach().to(device).contiguous() if first else weight.new_empty(weight.shape, device=device)
    dist.broadcast(value, 0)
    return value


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor's shards. If it has any, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """Return this rank's slice of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(weight: DTensor) -> slice:
    """Return where this rank's slice lies along the first dimension."""
    first = min(len(weight), weight.device_mesh.get_local_rank() * -(-len(weight) // weight.device_mesh.size()))
    return slice(first, first + len(weight.to_local()))

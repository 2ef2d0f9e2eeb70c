"""Weights and optimizer state, under names that depend neither on the strategy nor on this package's classes."""

from typing import Any, Protocol

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lit_rl.checkpoints.files import Pieces, join, read_rows
from lit_rl.errors import require
from lit_rl.models.lora import unwrap
from lit_rl.models.networks import Networks
from lit_rl.models.sharding import own_rows
from lit_rl.models.towers import with_towers
from lit_rl.models.vocabulary import kept_embeddings

Saved = dict[str, Tensor | Pieces]
NOT_SAVED = "networks.", "episode_metrics."


class SavedModule(Protocol):
    """A module whose tensors a checkpoint holds."""

    networks: Networks

    def state_dict(self, *, keep_vars: bool = False) -> dict[str, Any]: ...


def model_tensors(model: Any, role: str) -> dict[str, Tensor]:
    """Return the weights that train or that the base model lacks, with tied weights once.

    If everything trains, the buffers and the towers are included, so that export needs nothing else.
    """
    kept = kept_embeddings(model)
    model = unwrap(with_towers(model))
    tensors = {name: weight for name, weight in model.named_parameters() if weight.requires_grad or weight in kept}
    if all(weight.requires_grad for weight in model.parameters()):
        persistent = model.state_dict().keys()
        tensors |= {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return {f"{role}.{name}": tensor for name, tensor in tensors.items()}


def module_tensors(module: SavedModule) -> dict[str, Tensor]:
    """Return `policy.*`, `critic.*`, `value_head.*`, and whatever weights and buffers a subclass has added."""
    networks = module.networks
    tensors = model_tensors(networks.policy.model, "policy")
    if networks.critic is not None:
        tensors |= model_tensors(networks.critic.model, "critic")
    if networks.value_head is not None:
        tensors |= dict(networks.value_head.named_parameters("value_head"))
    everything = module.state_dict(keep_vars=True)
    return tensors | {name: tensor for name, tensor in everything.items() if not name.startswith(NOT_SAVED)}


def compact(module: SavedModule, state: dict[str, Any]) -> dict[str, Any]:
    """Give `module_tensors`' form to a module's whole `state_dict`, which a callback may have put in a checkpoint."""
    if not any(name.startswith("networks.") for name in state):
        return state
    names = {tensor: name for name, tensor in module.state_dict(keep_vars=True).items()}
    return {name: state[names[x]] if x in names else x.detach() for name, x in module_tensors(module).items()}


def expand(module: SavedModule, state: dict[str, Any], prefix: str) -> None:
    """Undo `compact`, in place, so that `load_state_dict` takes a checkpoint's weights. The frozen ones stay."""
    if not any(name.startswith(f"{prefix}policy.") for name in state):
        return
    weights = {prefix + name: tensor for name, tensor in module_tensors(module).items()}
    saved = {name: state.pop(name) for name in list(state) if name.startswith(prefix)}
    problem = mismatch(saved, weights)
    require(problem is None, f"The weights are from another model: {problem}.")
    values = {tensor: laid_out_like(tensor, saved[name]) for name, tensor in weights.items()}
    state |= {prefix + name: values.get(own, own) for name, own in module.state_dict(keep_vars=True).items()}


def of_role(tensors: dict[str, Any], role: str) -> dict[str, Any]:
    return {name: tensor for name, tensor in tensors.items() if name.startswith(f"{role}.")}


def mismatch(saved: Saved, tensors: dict[str, Tensor]) -> str | None:
    """Return the first way in which saved tensors don't fit."""
    for name in tensors | saved:
        if name not in saved:
            return f"it lacks {name}"
        if name not in tensors:
            return f"it has {name}, which is not trained here"
        if saved[name].shape != tensors[name].shape:
            return f"its {name} has shape {tuple(saved[name].shape)}, not {tuple(tensors[name].shape)}"
    return None


def laid_out_like(weight: Tensor, saved: Tensor | Pieces) -> Tensor:
    """Return a saved tensor, sharded as the weight is. A rank reads only its own slice."""
    if not isinstance(weight, DTensor) or saved.shape != weight.shape:
        return join(saved)
    own = read_rows(saved, own_rows(weight)).to(weight.device)
    return DTensor.from_local(own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


def optimizer_state(optimizer: Optimizer, module: SavedModule) -> dict[str, Any]:
    """Return an optimizer's state by the weights' names. Its settings are left for the resumed run to choose."""
    state = optimizer.state_dict()
    names = _names_in(optimizer, module)
    settings = optimizer.defaults
    return {
        "class": type(optimizer).__name__,
        "state": {names[index]: values for index, values in state["state"].items()},
        "group_state": [  # some optimizers count their steps or adapt their rate here
            {
                key: value
                for key, value in group.items()
                if key not in ("params", "lr") and value is not settings.get(key)
            }
            for group in state["param_groups"]
        ],
    }


def restore_optimizer(optimizer: Optimizer, module: SavedModule, saved: dict[str, Any]) -> None:
    kind = type(optimizer).__name__
    require(
        saved["class"] == kind,
        f"The checkpoint holds the state of {saved['class']}, which {kind} can't go on from. Restore the optimizer "
        "setting, or export the checkpoint and start a new run from that.",
    )
    state = {
        index: {
            key: laid_out_like(weight, value) if isinstance(value, Tensor | Pieces) else value
            for key, value in saved["state"][name].items()
        }
        for index, (name, weight) in enumerate(zip(_names_in(optimizer, module), _weights(optimizer), strict=True))
        if name in saved["state"]
    }
    groups = zip(optimizer.state_dict()["param_groups"], saved["group_state"], strict=True)
    optimizer.load_state_dict({"state": state, "param_groups": [group | own for group, own in groups]})


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _names_in(optimizer: Optimizer, module: SavedModule) -> list[str]:
    names = {tensor: name for name, tensor in module_tensors(module).items()}
    return [names.get(weight, "") for weight in _weights(optimizer)]  # a frozen weight has no name, and no state

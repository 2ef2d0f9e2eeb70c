"""Making a module from a checkpoint."""

import inspect
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.core.saving import load_hparams_from_yaml

from lit_rl.checkpoints import files, hparams
from lit_rl.checkpoints.exporting import rebuild, stored_tokenizer
from lit_rl.errors import LitRLError, require
from lit_rl.models.origin import ModelOrigin
from lit_rl.models.towers import PROCESSOR_FILES

OF_THE_MACHINES = "sampler", "max_staleness"  # Without these, a stranger's file can't send weights anywhere.
# Each stage reads these beside the models, and `fit` reads all. Those of TRAINING must suit each other.
PREDICTING = {"environment", "limits", "sampling", "val_sampling", "val_samples", "seed"}
EVALUATING = PREDICTING | {"rewards", "reward_weights", "val_metrics", "pass_reward", "metrics"}
TRAINING = {"advantage", "objective", "group_size", "spare_prompts", "kl_coef", "kl_in", "kl_estimator", "critic_lr"}
TRAINING |= {"reference"}


def load_from_checkpoint(
    cls: Any,
    checkpoint_path: Any,
    map_location: Any = None,
    hparams_file: str | Path | None = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    *,
    trusted: bool = False,
    **given: Any,
) -> Any:
    """Make a module with a checkpoint's weights and arguments. Any that it lacks are asked for when a run needs them.

    Args:
        checkpoint_path: A file, or a sharded checkpoint's folder.
        map_location: The device to move the module to. By default, it stays on the CPU.
        hparams_file: A YAML file of arguments, in place of the checkpoint's.
        strict: Has no effect: weights that don't fit are always refused.
        weights_only: False lets the file hold any object, and so run any code.
        trusted: Import and run the rewards, environments and other code that it names from outside lit_rl.
        given: Arguments in place of the stored ones. `trust_remote_code` counts only here.
    """
    checkpoint = files.read_any(checkpoint_path, weights_only is not False)
    own = checkpoint["lit_rl"]
    stored = load_hparams_from_yaml(hparams_file, False) if hparams_file else own["arguments"]
    policy = getattr(cls, "model_argument", "policy")
    if given.get(policy, stored.get(policy)) != stored.get(policy):
        stored = {name: value for name, value in stored.items() if name != "revision"}  # It pinned another policy.
    parameters = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def takes(name: str) -> bool:
        return (takes_any or name in parameters) and name not in given

    arguments, lacking = {}, {}
    for name, description in stored.items():
        if takes(name) and name not in ("tokenizer", "processor", hparams.NEVER_STORED, *OF_THE_MACHINES):
            try:
                arguments[name] = hparams.revive(description, trusted)
            except LitRLError as reason:
                lacking[name] = str(reason)
    trust = given.get(hparams.NEVER_STORED, False)
    pinned = arguments | given
    pinned["policy"] = pinned.get(policy)
    for role in ("critic", "reference"):
        if arguments.get(role) and not _at_hand(arguments[role], pinned, trust):
            lacking[role] = f"{arguments.pop(role)!r} can't be loaded"
    for model in [model for term in arguments.get("losses") or () for model in getattr(term, "models", {}).values()]:
        if not _at_hand(model, pinned, trust):
            lacking["losses"] = f"{model!r} can't be loaded"
            arguments.pop("losses", None)
    if "rewards" in lacking:
        arguments.pop("reward_weights", None)
    if cannot_train := lacking.keys() - EVALUATING - {policy}:  # Then the rest may not suit the defaults.
        arguments = {name: value for name, value in arguments.items() if name not in TRAINING}
    if "tokenizer" not in given:
        arguments["tokenizer"] = stored_tokenizer(own["files"], trust)
    if "processor" not in given and own["files"].keys() & PROCESSOR_FILES:
        arguments["processor"] = own["files"]  # It loads from them at the first picture.

    def build(**models: Any) -> Any:
        module = _construct(cls, {name: x for name, x in (arguments | models).items() if takes(name)}, given)
        module.origins.had_reference = own["has_reference"] and not cannot_train and "kl_coef" not in given
        module.origins.follow(checkpoint)
        module.configure_model()
        return module

    named = policy in given or ("lora" not in lacking and _at_hand(arguments.get(policy), pinned, trust))
    module = build() if named else None
    if module is None or not (policy in given or module.contents.began_alike(checkpoint)):
        if pinned.get("reference") or policy != "policy":  # A reward model has no reference.
            lacking.pop(policy, None)
        elif "lora" not in lacking:
            lacking["policy"] = "the KL reference is the starting policy, which is not at hand"
        module = build(**{policy: rebuild(checkpoint, None, trust)}, lora=None, revision=None)
    # A subclass may have supplied it again by itself.
    module.lacking = {
        name: why for name, why in lacking.items() if name == "policy" or module.hparams.get(name) != stored[name]
    }
    module.hparams.update({name: value for name, value in stored.items() if name not in given})
    module.on_load_checkpoint(checkpoint)
    module.contents.restore(checkpoint)
    return module.to(map_location) if isinstance(map_location, str | torch.device) else module


def _construct(cls: Any, stored: dict[str, Any], given: dict[str, Any]) -> Any:
    """Make the module, without any stored argument that a subclass which passes `**kwargs` on sets itself."""
    try:
        return cls(**stored, **given)
    except TypeError as error:
        twice = re.search(r"multiple values for (?:keyword )?argument '(\w+)'", str(error))
        if not (twice and twice[1] in stored):
            raise
        return _construct(cls, {name: value for name, value in stored.items() if name != twice[1]}, given)


def require_arguments(lacking: dict[str, str], stage: str, needs_reference: bool) -> None:
    wanted = {"fit": set(lacking) - (set() if needs_reference else {"policy"}), "predict": PREDICTING}
    names = [name for name in lacking if name in wanted.get(stage, EVALUATING)]
    require(
        not names,
        f"The module came from a checkpoint without {', '.join(f'{name} ({lacking[name]})' for name in names)}. "
        "Pass that to load_from_checkpoint again. For code from outside lit_rl, you may instead pass trusted=True.",
    )


def _at_hand(model: Any, arguments: dict[str, Any], trust: bool) -> bool:
    revision = arguments.get("revision") if model == arguments.get("policy") else None
    with suppress(LitRLError):
        return isinstance(model, str) and bool(ModelOrigin(model, trust, revision=revision).config)
    return False

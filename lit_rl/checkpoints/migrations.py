"""The only code that knows what earlier releases stored. Every checkpoint passes through `upgrade` as it is read.

To change what a key means, raise `FORMAT` and add a step that brings the format before it up to date.
"""

from dataclasses import asdict
from typing import Any

import yaml

from lit_rl.checkpoints.experiment import Experiment, code_names, data_names
from lit_rl.credentials import hide
from lit_rl.data.mixture import named_sources
from lit_rl.errors import require
from lit_rl.models.description import LoadingRules
from lit_rl.runs.checkpoints import CheckpointFolder

FORMAT = 2
# The command line's default for these has changed. They have no bearing on training, so a resume doesn't report them.
CHANGED_DEFAULTS = {"trainer.enable_autolog_hparams"}

_FIRST_RELEASE_RULES = LoadingRules(text_only=True, peft_targets=True, keep_embeddings=False, strict_adapter=False)
_FIRST_RELEASE_LR = 1e-5
_FIRST_RELEASE_TOKENS = 256
_FIRST_RELEASE_LAM = 0.95
_FIRST_RELEASE_HEAD_LR = 1e-3


def upgrade(checkpoint: Any, path: object = "The checkpoint") -> dict[str, Any]:
    """Bring a checkpoint to today's format in place, and return it. Refuse one that lit_rl can't read."""
    require(
        isinstance(checkpoint, dict) and "lit_rl" in checkpoint,
        f"{path} was not written by lit_rl. To start from other weights, give their Hugging Face folder as the policy.",
    )
    version = checkpoint["lit_rl"]["format"]
    require(
        version <= FORMAT, f"{path} has the newer format {version}, and this lit_rl reads {FORMAT}. Upgrade lit_rl."
    )
    if version == 1:
        _from_format_1(checkpoint)
    return checkpoint


def slurm_job(folder: CheckpointFolder) -> str:
    """Return the mark of the SLURM job that took a folder of checkpoints. Earlier releases left it one level up."""
    marks = folder.slurm_job, CheckpointFolder(folder.path.parent).slurm_job
    return next(filter(None, (mark.read_text() for mark in marks if mark.exists())), "")


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    """Format 1 gained keys from release to release, so each one that is missing is filled in."""
    own = checkpoint["lit_rl"]
    recorder = checkpoint.get("callbacks", {}).get("Recorder", {})
    config = yaml.safe_load(recorder.get("config", ""))
    arguments = own.setdefault("arguments", checkpoint.pop("hyper_parameters", {}))  # the first release stored none
    own.setdefault("has_reference", False)
    own["loading"] = asdict(_FIRST_RELEASE_RULES if own.pop("as_released", True) else LoadingRules())
    own["loading"]["keep_score"] = False
    if "began_with" not in own:
        own["began_with"] = _began_with(arguments)
    own["began_with"] |= _of_the_critic(arguments)
    if "experiment" not in own:
        own["experiment"] = asdict(_experiment(arguments, config))
    for model in own["models"].values():
        model.setdefault("keeps_embeddings", False)
    if config:
        recorder["config"] = yaml.safe_dump(hide(config), sort_keys=False)  # it may hold API keys
    own["format"] = 2


def _began_with(arguments: dict[str, Any]) -> dict[str, Any]:
    sampling = arguments.get("sampling") or {}
    length = sampling.get("init_args", sampling).get("max_new_tokens", _FIRST_RELEASE_TOKENS)
    return {"lr": arguments.get("lr", _FIRST_RELEASE_LR), "max_new_tokens": length, "reserved_tokens": length}


def _of_the_critic(arguments: dict[str, Any]) -> dict[str, Any]:
    """Releases had one λ for everything, one default rate for a value head of any width, and no centring."""
    lam = (arguments.get("advantage") or {}).get("init_args", {}).get("lam", _FIRST_RELEASE_LAM)
    head_lr = arguments.get("value_head_lr", _FIRST_RELEASE_HEAD_LR)
    return {"lambdas": {"lam": lam, "critic_lam": None}, "value_head_lr": head_lr, "center_values": False}


def _experiment(arguments: dict[str, Any], config: dict[str, Any] | None) -> Experiment:
    """Tell as much as the module's arguments and the command line's config do. Either may be missing."""
    sources = named_sources(config and config["data"]["train"], "train").values()
    return Experiment(
        rewards=code_names(arguments.get("rewards")) if arguments else None,
        environment=code_names(arguments.get("environment")) if arguments else None,
        data=sorted(name for source in sources for name in data_names(source.data)),
    )

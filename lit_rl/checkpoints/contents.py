"""What the modules put into Lightning's checkpoint, and take out of it, as docs/reference/checkpoints.md says."""

from dataclasses import asdict
from typing import Any, Protocol, cast

import torch
from lightning import LightningModule, Trainer
from transformers import PreTrainedTokenizerBase

from lit_rl.checkpoints import hparams, origin, tensors
from lit_rl.checkpoints.experiment import Experiment
from lit_rl.checkpoints.migrations import FORMAT, upgrade
from lit_rl.checkpoints.position import Position
from lit_rl.errors import require, warn
from lit_rl.integration.attaching import trainer_of
from lit_rl.integration.averaging import averaged_modules
from lit_rl.models.origin import ModelOrigin
from lit_rl.models.precision import weight_types
from lit_rl.models.reference import Frozen, Reference
from lit_rl.ranks import Ranks
from lit_rl.types import REFERENCE


class Checkpointed(tensors.SavedModule, Protocol):
    """What else a checkpoint reads of its module."""

    origin: ModelOrigin
    settings: Any

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @property
    def trainer(self) -> Trainer: ...


class Contents:
    """Saves and restores one module. Make it before the module trains, as it notes where the models began."""

    def __init__(self, module: Checkpointed) -> None:
        self._module = module
        self._networks = module.networks
        roles = {"policy": self._networks.policy, "critic": self._networks.critic}
        given = {name: each.copy for name, each in self._networks.frozen.items() if type(each) is Frozen}
        roles = given | roles
        self._models = {role: origin.identify(network.model) for role, network in roles.items() if network}
        if self._networks.sharded:
            self._models = Ranks.of_process().gather(self._models)[0]
        self.experiment = Experiment()  # as the latest fit began, since a callback may change the environment
        self.trained_in = torch.float32  # the type that the policy's weights were rounded to whenever it was sampled

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        if "lit_rl" in checkpoint:
            return
        reference = self._networks.reference and self._networks.reference.state()
        names = self._reference_names()
        files = origin.hub_files(self._networks.policy.model, self._module.tokenizer, self._run_folders())
        checkpoint["state_dict"] = tensors.compact(self._module, checkpoint["state_dict"])
        checkpoint["lit_rl"] = {
            "format": FORMAT,
            # Under Lightning's key, LightningCLI would lay them over its flags. A subclass's own may hold objects.
            "arguments": hparams.describe(checkpoint.pop("hyper_parameters", {})),
            "experiment": asdict(self.experiment),
            "position": asdict(Position.of(self._module.trainer)),
            "began_with": asdict(self._module.settings.began_with),
            "models": self._models,
            "policy_dtype": str(self._networks.policy_dtype).removeprefix("torch."),
            "files": files | self._module.origin.processor_files,
            "loading": asdict(self._module.origin.rules),
            "has_reference": self._networks.reference is not None,
            "reference": {names[name]: weight for name, weight in (reference or {}).items()},
        }

    def restore(self, checkpoint: dict[str, Any]) -> None:
        own = upgrade(checkpoint)["lit_rl"]  # the caller may have read it with torch.load
        trainer = trainer_of(cast(LightningModule, self._module))
        if own.get("restored"):
            return
        own["restored"] = True  # by the module's hook, or by `Storage` if a subclass has replaced that
        fitting = trainer is not None and trainer.state.fn == "fit"
        saved = tensors.compact(self._module, checkpoint["state_dict"])
        weights = tensors.module_tensors(self._module)
        if fitting:  # under WeightAveraging, `state_dict` is the average
            saved = checkpoint.get("current_model_state", saved)
        if not fitting and tensors.mismatch(saved, weights):  # the policy alone can play, whatever trained it
            saved, weights = tensors.of_role(saved, "policy"), tensors.of_role(weights, "policy")
        self._check_models(own["models"], tensors.mismatch(saved, weights), fitting)
        for name, weight in weights.items():
            weight.detach().copy_(tensors.laid_out_like(weight, saved[name]))
        self.trained_in = getattr(torch, own["policy_dtype"])
        self.keep_policy()
        self._networks.release_towers()

        if isinstance(self._networks.reference, Reference) and own["reference"]:
            for name, saved_name in self._reference_names().items():
                value = tensors.laid_out_like(weights[saved_name], own["reference"][saved_name])
                self._networks.reference.restore(name, value)
        if fitting:
            self._resume(checkpoint)
        else:
            checkpoint.pop("callbacks", None)  # their state belongs to the training run
            for average in averaged_modules(trainer) if trainer else ():
                average.load_state_dict(self._module.state_dict())

    def keep_policy(self) -> None:
        """At another precision than the one that trained the policy, round its weights as that one did.

        Mixed precision samples the rounded weights. Their fp32 copies also hold drift that never had any effect, and
        with it they can be a much worse policy.
        """
        if self.trained_in not in (torch.float32, self._networks.policy_dtype):
            model = self._networks.policy.model
            type_of = weight_types(model, self.trained_in)
            for name, weight in model.named_parameters():
                weight.detach().copy_(weight.detach().to(dtype=type_of(name)))
            self.trained_in = torch.float32

    def began_alike(self, checkpoint: dict[str, Any]) -> bool:
        """Whether this policy started from the weights that the checkpoint's did."""
        saved = checkpoint["lit_rl"]["models"]["policy"]
        return saved["starting_weights"] == self._models["policy"]["starting_weights"]

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        own = checkpoint["lit_rl"]
        trainer = self._module.trainer
        require(
            checkpoint.get("optimizer_states"),
            "The checkpoint holds only weights, so a run can't resume from it. Export it, and start a run from that.",
        )
        if not self.began_alike(checkpoint):
            message = f"The checkpoint's run began from another model than this policy: {_name(own['models'])}."
            require(
                own["reference"] or not isinstance(self._networks.reference, Reference),
                f"{message} The starting policy is the KL reference, so give that one. (A model object is trained in "
                "place: load it afresh.)",
            )
            warn(f"{message} The checkpoint's weights replace the policy's.")
        for role in self._networks.frozen:
            before, now = (_describe_frozen(models, role) for models in (own["models"], self._models))
            if (own["has_reference"] if role == REFERENCE else role in own["models"]) and before[1] != now[1]:
                warn(f"The checkpoint's run had another {role}, {before[0]}. From here on it is {now[0]}.")
        if not trainer.strategy.lightning_restore_optimizer:  # ModelParallelStrategy leaves that to its own loader
            trainer.strategy.load_optimizer_state_dict(checkpoint)
        Position(**own["position"]).resume(trainer, checkpoint)

    def _check_models(self, saved: dict[str, Any], mismatch: str | None, fitting: bool) -> None:
        roles = ["policy", *["critic"] * (fitting and "critic" in saved and "critic" in self._models)]
        problem = mismatch or next(filter(None, (origin.difference(saved[r], self._models[r]) for r in roles)), None)
        require(
            problem is None,
            f"The checkpoint is from another model, {_name(saved)}: {problem}. Use the algorithm, policy, critic and "
            "lora that saved it, or start a new run in another folder.",
        )

    def _run_folders(self) -> list[str]:
        """Return the local folders that the run saves to."""
        trainer = self._module.trainer
        given = [getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks]
        return [str(folder) for folder in [*given, trainer.default_root_dir] if folder and "://" not in str(folder)]

    def _reference_names(self) -> dict[str, str]:
        """Return a checkpoint's name for each of the reference's weights."""
        model = self._networks.policy.model
        names = {weight: name for name, weight in tensors.model_tensors(model, "policy").items()}
        return {name: names[weight] for name, weight in model.named_parameters() if weight.requires_grad}


def _name(models: dict[str, Any], role: str = "policy") -> str:
    model = models[role]
    return f"'{model['name']}'" if model["name"] else f"a {model['model_type']} model object"


def _describe_frozen(models: dict[str, Any], role: str) -> tuple[str, str | None]:
    """Return a frozen model's name, and its fingerprint if it was given."""
    given = models.get(role)
    return (_name(models, role), given["frozen_weights"]) if given else ("the starting policy", None)

"""The language models that a module names, before and as they load."""

from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch import nn

from lit_rl import backends
from lit_rl.backends.protocol import Backend
from lit_rl.errors import require
from lit_rl.models.classifiers import is_reward_model, make_reward_model
from lit_rl.models.description import LoadingRules
from lit_rl.models.networks import Networks
from lit_rl.models.origin import ModelOrigin
from lit_rl.modules import strategies
from lit_rl.modules.settings import Defaults, Settings
from lit_rl.modules.statistics import arguments_of
from lit_rl.ranks import Ranks
from lit_rl.types import REFERENCE


class Origins:
    """Where the policy, any critic, any given reference and the frozen models of the loss's terms come from."""

    def __init__(self, settings: Settings, critic: str | Path | nn.Module | None, values: bool) -> None:
        self._settings, self._values = settings, values
        self.policy = self._origin(settings.policy, "policy")
        require(
            settings.revision is None or (isinstance(settings.policy, str) and not Path(settings.policy).exists()),
            "revision pins a model on the hub, but the policy is a folder or an object. Unset it.",
        )
        self.critic = None if critic is None else self._origin(critic, "critic")
        self.reference = None if settings.reference is None else self._origin(settings.reference, REFERENCE)
        self.frozen: dict[str, ModelOrigin] = {}
        self.had_reference = False  # A checkpoint's run may have had one, as when a callback set `kl_coef`.
        self._kept_defaults: Defaults | None = None
        self._kept_autocast: torch.dtype | None = None
        known = {"entropy", "router_balance", REFERENCE, *["values"] * values}
        for term in settings.losses:
            for name, model in term.models.items():
                origin = self.frozen.setdefault(name, self._origin(model, name))
                require(
                    name not in (REFERENCE, "policy", "critic") and origin.given == ModelOrigin(model).given,
                    f"The loss term {term.name!r} gives the name {name!r} to a second model. Choose another.",
                )
            require(
                not isinstance(term.needs, str) and set(term.needs) <= known | set(term.models),
                f"The loss term {term.name!r} needs {term.needs!r}, but can list only {sorted(known)}.",
            )

    @property
    def trained(self) -> list[ModelOrigin]:
        return [self.policy, self.critic] if self.critic else [self.policy]

    @property
    def others(self) -> list[ModelOrigin]:
        return [*self.trained[1:], *self.copies.values()]

    @property
    def copies(self) -> dict[str, ModelOrigin]:
        """The frozen models that load beside the policy."""
        return self.frozen | ({REFERENCE: self.reference} if self.reference and self.needs_reference else {})

    @property
    def needs_reference(self) -> bool:
        settings = self._settings
        by_metrics = any("ref_logprobs" in arguments_of(metric) for metric in settings.metrics.values())
        by_terms = any(REFERENCE in term.needs for term in settings.losses)
        return settings.kl_coef > 0 or by_metrics or by_terms or self.had_reference

    @property
    def positions(self) -> int | None:
        return min((origin.positions for origin in (self.policy, *self.others) if origin.positions), default=None)

    @property
    def episode_tokens(self) -> int | None:
        """The models' limit on an episode. An encoder-decoder's prompt and completion don't share its positions."""
        return None if self.policy.config.is_encoder_decoder else self.positions

    def prompt_limit(self) -> tuple[int | None, str | None]:
        """Return the most tokens in a prompt that leave room for a whole turn, and why, with the cure."""
        self.fill_defaults()
        positions = self.positions
        turn = self._settings.reserved_tokens
        limit = self._settings.limits.max_tokens
        require(
            positions is None or turn < positions,
            f"max_new_tokens is {turn}, but the model has only {positions} positions for a prompt and its completion. "
            "Lower max_new_tokens.",
        )
        limits = [(limit - 1, f"limits.max_tokens is {limit}. Raise that")] if limit and limit > 1 else []
        if positions:
            shortest = next(origin for origin in (self.policy, *self.others) if origin.positions == positions)
            cause = shortest.describe_positions()
            in_a_row = positions - turn, f"{cause}, and max_new_tokens takes {turn} of them. Lower max_new_tokens"
            limits.append(in_a_row if self.episode_tokens else (positions, f"{cause}. Shorten it"))
        return min(limits, default=(None, None))

    def follow(self, checkpoint: dict[str, Any], loaded: bool = False) -> None:
        """Take the default rate and lengths of a checkpoint's run, and its models' shape unless ours are `loaded`."""
        own = checkpoint["lit_rl"]
        self._kept_defaults = Defaults(**own["began_with"])
        if not loaded:
            self._kept_autocast = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(own["policy_dtype"])
            for origin in self.trained:
                origin.rules = LoadingRules(**own["loading"])

    def fill_defaults(self) -> None:
        """Settle the rate and the lengths, which takes the models' configs but no weights."""
        settings = self._settings
        adapters = bool(settings.lora) or self.policy.has_adapter
        settings.fill(self._kept_defaults or Defaults.of_models(adapters, settings.classifies, self.positions))

    def build(self, trainer: Trainer | None, backend: Backend | None) -> Networks:
        """Load the models for a Trainer's precision and sharding. Without a back end, they stay where the policy is."""
        settings = self._settings
        autocast = strategies.autocast_dtype(trainer) if trainer else self._kept_autocast
        mesh = strategies.sharding_mesh(trainer) if trainer else None
        ranks = Ranks.of_process() if mesh else Ranks()
        for origin in self.trained:
            require(
                settings.lora or origin.has_adapter or not origin.is_quantized(None),
                f"The {origin.role} '{origin.name}' is in bitsandbytes' 4 bits, where only adapters can train. Set "
                "lora, or name an unquantised model.",
            )
        policy, *critic = (origin.load_on_first_rank(settings.lora, autocast, ranks) for origin in self.trained)
        if settings.classifies:
            make_reward_model(policy)
        require(
            settings.classifies or not is_reward_model(policy),
            "The policy is an object that RewardModel has trained in place, so it can't write. Load it afresh.",
        )
        networks = Networks(
            policy,
            *critic,
            backend=backend or backends.choose(policy.device, settings.compile),
            values=self._values,
            reference=self.needs_reference and not self.reference,
            plain=settings.plain,
            recompute=bool(settings.activation_checkpointing),
            autocast=autocast,
            mesh=mesh,
        )
        for name, origin in self.copies.items():
            networks.add_frozen(name, origin.load_frozen(autocast, ranks))
        return networks

    def add_reference(self, networks: Networks) -> None:
        """Give a reference to networks that were built without one."""
        require(not networks.sharded, "A sharded policy can't gain a reference. Set kl_coef before the first run.")
        if self.reference:
            networks.add_frozen(REFERENCE, self.reference.load_frozen(networks.autocast, Ranks()))
        else:
            networks.add_reference()

    def _origin(self, model: Any, role: str) -> ModelOrigin:
        """Describe one model. The revision goes with the policy's name, whichever role has that."""
        settings = self._settings
        revision = settings.revision if isinstance(model, str) and model == settings.policy else None
        reads_score = role == "critic" or settings.classifies
        origin = ModelOrigin(model, settings.trust_remote_code, role, revision, reads_score)
        origin.processor_kwargs = settings.processor_kwargs
        if role == "policy" or not isinstance(model, str | Path):  # An object may name no processor of its own.
            origin.processor_source = settings.processor
        return origin

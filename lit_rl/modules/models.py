"""The language models that a module names, before and as they load."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from lit_rl import backends
from lit_rl.backends.protocol import Backend
from lit_rl.errors import require
from lit_rl.losses import LossTerm
from lit_rl.models.networks import Networks
from lit_rl.models.source import ModelSource
from lit_rl.modules.settings import Settings
from lit_rl.modules.statistics import arguments_of
from lit_rl.ranks import Ranks
from lit_rl.types import REFERENCE


class Models:
    """The policy, any critic, and the frozen models of the loss's terms."""

    def __init__(self, settings: Settings, critic: Any, terms: Sequence[LossTerm], values: bool) -> None:
        self._settings, self._values, trust = settings, values, settings.trust_remote_code
        self.policy = ModelSource(settings.policy, trust)
        self.critic = None if critic is None else ModelSource(critic, trust, "critic")
        self.frozen: dict[str, ModelSource] = {}
        self.had_reference = False  # in the run that a checkpoint came from, where a callback may have set kl_coef
        known = {"entropy", REFERENCE, *["values"] * values}
        for term in terms:
            for name, model in term.models.items():
                source = self.frozen.setdefault(name, ModelSource(model, trust, name))
                require(
                    name != REFERENCE and source.given == ModelSource(model).given,
                    f"The loss term {term.name!r} gives the name {name!r} to a second model. Choose another.",
                )
            require(
                not isinstance(term.needs, str) and set(term.needs) <= known | set(term.models),
                f"The loss term {term.name!r} needs {term.needs!r}, but can list only {sorted(known)}.",
            )

    @property
    def others(self) -> list[ModelSource]:
        return [*filter(None, [self.critic]), *self.frozen.values()]

    @property
    def needs_reference(self) -> bool:
        settings = self._settings
        by_metrics = any("ref_logprobs" in arguments_of(metric) for metric in settings.metrics.values())
        by_terms = any(REFERENCE in term.needs for term in settings.losses)
        return settings.kl_coef > 0 or by_metrics or by_terms or self.had_reference

    @property
    def positions(self) -> int | None:
        return min((source.positions for source in (self.policy, *self.others) if source.positions), default=None)

    @property
    def episode_tokens(self) -> int | None:
        """An encoder-decoder model's prompt and completion don't share its positions."""
        return None if self.policy.config.is_encoder_decoder else self.positions

    @property
    def max_prompt_tokens(self) -> int | None:
        settings, positions = self._settings, self.positions
        turn, limit = (
            max(settings.sampling.max_new_tokens, settings.val_sampling.max_new_tokens),
            settings.limits.max_tokens,
        )
        require(
            positions is None or turn < positions,
            f"max_new_tokens is {turn}, but the model has only {positions} positions for a prompt and its completion. "
            "Lower max_new_tokens.",
        )
        room = self.episode_tokens - turn if self.episode_tokens else positions
        return min(filter(None, [room, limit and limit - 1]), default=None)

    def build(self, backend: Backend | None, autocast: torch.dtype | None, mesh: DeviceMesh | None) -> Networks:
        """Without a back end, they stay where the policy is."""
        settings, ranks = self._settings, Ranks.of_process() if mesh else Ranks()
        policy: Any
        policy, critic = (
            each and each.load_on_first_rank(settings.lora, autocast, ranks) for each in (self.policy, self.critic)
        )
        networks = Networks(
            policy,
            critic,
            backend=backend or backends.choose(policy.device, settings.compile),
            values=self._values,
            reference=self.needs_reference,
            plain=settings.plain,
            recompute=bool(settings.activation_checkpointing),
            autocast=autocast,
            mesh=mesh,
        )
        for name, source in self.frozen.items():
            model = source.load_on_first_rank(None, autocast, ranks) if isinstance(source.given, str) else source.given
            networks.add_frozen(name, model, settings.plain, mesh)
        return networks

"""The policy, the critic and the frozen models of one run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lit_rl.backends.portable import Portable
from lit_rl.backends.protocol import Backend
from lit_rl.errors import require, warn
from lit_rl.models.blueprint import Blueprint
from lit_rl.models.check import plain_by_design, tuned_path_mismatch
from lit_rl.models.lora import is_adapted, unwrap
from lit_rl.models.memory import Plan
from lit_rl.models.packing import Pack
from lit_rl.models.precision import cast_weights, widen_base
from lit_rl.models.publishing import publish
from lit_rl.models.reference import Frozen, Reference
from lit_rl.models.scorer import Scores, TokenScorer
from lit_rl.models.sharding import from_first_rank, shard, whole
from lit_rl.models.towers import with_towers
from lit_rl.ranks import Ranks
from lit_rl.types import REFERENCE, Episode


class Networks(nn.Module):
    """Holds what trains as submodules, and the `frozen` models aside, by name.

    Args:
        policy: The language model to train.
        critic: A separate model for the value head, or `None` to put the head on the policy.
        backend: What runs the tuned path. The models move to its device.
        values: Whether to estimate values at all.
        reference: Whether to keep the starting policy as a reference. Another is added as a frozen model.
        plain: Use the plain path even if the tuned one would do.
        recompute: Activation checkpointing.
        autocast: The type of mixed precision, if any.
        mesh: The ranks to shard over, if any. All then take rank 0's weights, and need none of their own.
    """

    def __init__(
        self,
        policy: Any,
        critic: Any = None,
        *,
        backend: Backend,
        values: bool = False,
        reference: bool = False,
        plain: bool = False,
        recompute: bool = False,
        autocast: torch.dtype | None = None,
        mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__()
        self.backend, self.autocast, self.sharded = backend, autocast, mesh is not None

        def network(model: Any, value_head: bool) -> TokenScorer:
            if mesh is None:
                model.to(backend.device)
            return TokenScorer(model, backend, _agree_to_tune(model, autocast, plain, mesh), value_head, recompute)

        self.policy, self.critic = network(policy, values and critic is None), None
        if critic is not None:
            _freeze_unused_head(unwrap(critic))
            self.critic = network(critic, True)
        if (recompute or self.sharded) and not self.policy.blocks():
            warn(
                f"{type(unwrap(policy)).__name__} marks no block as a GradientCheckpointingLayer, so "
                "activation_checkpointing saves nothing, and FSDP2 gathers the whole model for every pass."
            )
        self.blueprint = Blueprint(policy)
        for each in (self.policy, self.critic):
            if each is not None and mesh is not None:
                shard(each, each.blocks(), mesh, autocast, lambda _, weight: from_first_rank(weight, backend.device))
        self.frozen: dict[str, Frozen] = (
            {REFERENCE: Reference(self.policy, self._frozen_copy(mesh))} if reference else {}
        )

    def run_on(self, backend: Backend, autocast: torch.dtype | None) -> None:
        """For another Trainer than the one that the networks were built for."""
        self.backend, self.autocast = backend, autocast
        for network in filter(None, (self.policy, self.critic, *self._copies)):
            network.backend = backend
            widen_base(network.model, autocast)
        if autocast and not self.sharded:
            for network in self._copies:
                cast_weights(network.model, autocast)

    def follow(self, plan: Plan) -> None:
        self.backend.micro_batch_tokens = plan.micro_batch_tokens
        for network in filter(None, (self.policy, self.critic)):
            network.recompute, network.limits = plan.recompute, plan.limits

    @property
    def reference(self) -> Frozen | None:
        return self.frozen.get(REFERENCE)

    @property
    def tuned(self) -> bool:
        return all(network.tuned for network in filter(None, (self.policy, self.critic, *self._copies)))

    @property
    def packed(self) -> bool:
        return all(network.packed for network in filter(None, (self.policy, self.critic, *self._copies)))

    @property
    def value_head(self) -> nn.Module | None:
        return (self.critic or self.policy).value_head

    @property
    def policy_dtype(self) -> torch.dtype:
        """The type in which to publish the policy.

        Mixed precision samples and validates the weights rounded, and unrounded they can be a much worse policy. An
        adapter is the exception: it acts beside the base, and merging it in 16 bits would round its changes away.
        """
        return torch.float32 if is_adapted(self.policy.model) else self.autocast or torch.float32

    def forward(
        self, episodes: Sequence[Episode] | Pack, temperature: float, entropy: bool = False, pad_to: int | None = None
    ) -> Scores:
        scores = self.policy(episodes, temperature, entropy=entropy, autocast=self.autocast, pad_to=pad_to)
        if self.critic is None:
            return scores
        return scores._replace(
            values=self.critic(episodes, logprobs=False, autocast=self.autocast, pad_to=pad_to).values
        )

    def score_portably(self, episodes: Sequence[Episode], temperature: float) -> Any:
        """The policy's log-probabilities and entropies."""
        with self.portably():
            return self.policy(episodes, temperature, entropy=True, autocast=self.autocast)

    @contextmanager
    def portably(self) -> Iterator[None]:
        """Score without gradients, and without fast paths, which only `fit` checks and compiles."""
        networks = [*filter(None, (self.policy, self.critic, *self._copies))]
        for network in networks:
            network.backend = Portable(self.backend.device)
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            for network in networks:
                network.backend = self.backend

    def close(self) -> None:
        """Leave the device and spare memory to others. Lightning moves the submodules off it."""
        for network in () if self.sharded else self._copies:
            network.cpu()
        self.backend.close()

    def add_reference(self) -> None:
        """Take the policy as it is now for the reference."""
        self.frozen[REFERENCE] = Reference(self.policy, self._frozen_copy(None))

    def add_frozen(self, name: str, model: Any, plain: bool, mesh: DeviceMesh | None) -> None:
        """Take a copy of the model, which may be one that goes on training."""
        model = Blueprint(model).snapshot(self.autocast or torch.float32, clone=True)
        copy = TokenScorer(model, self.backend, _agree_to_tune(model, None, plain, mesh))
        if mesh is not None:
            shard(
                copy, copy.blocks(), mesh, self.autocast, lambda _, weight: from_first_rank(weight, self.backend.device)
            )
        self.frozen[name] = Frozen(copy)

    def save_pretrained(self, folder: str | Path, tokenizer: Any, adapter: bool, write: bool) -> None:
        """Gather the policy, which every rank must help with, and write it where `write` is set."""
        adapted = is_adapted(self.policy.model)
        require(adapted or not adapter, "The policy has no LoRA adapter. Save it whole instead.")
        merge = adapted and not adapter
        # Merging writes into the weights, so it needs a clone.
        model = self.blueprint.snapshot(
            None if adapter else self.policy_dtype, clone=merge, device="cpu" if write else "meta"
        )
        if write:
            publish(with_towers(model, clone=not adapter), tokenizer, Path(folder), adapter, self.policy_dtype)
            tokenizer.save_pretrained(folder)

    @property
    def _copies(self) -> list[TokenScorer]:
        return [each.copy for each in self.frozen.values() if each.copy]

    def _frozen_copy(self, mesh: DeviceMesh | None) -> TokenScorer | None:
        if is_adapted(self.policy.model):
            return None
        model = self.blueprint.snapshot(self.autocast, clone=True, device="meta" if mesh else None)
        copy = TokenScorer(model, self.backend, self.policy.tuned)
        if mesh is not None:
            weights = dict(self.policy.named_parameters())
            shard(
                copy,
                copy.blocks(),
                mesh,
                self.autocast,
                lambda name, like: whole(weights[name].detach().to(like.dtype)),
            )
        return copy


def _agree_to_tune(model: Any, autocast: torch.dtype | None, plain: bool, mesh: DeviceMesh | None) -> bool:
    """When sharding, only rank 0 has weights to try."""
    ranks = Ranks.of_process() if mesh else Ranks()
    return ranks.gather(not (plain or ranks.rank) and _can_tune(model, autocast))[0]


def _can_tune(model: Any, autocast: torch.dtype | None) -> bool:
    if plain_by_design(model):
        return False
    mismatch = tuned_path_mismatch(model, autocast)
    if mismatch:
        warn(f"{type(unwrap(model)).__name__} runs on the slower plain path, with the same results: {mismatch}.")
    return mismatch is None


def _freeze_unused_head(critic: Any) -> None:
    """DDP waits for a gradient from every trainable weight, and a critic's language head gets none."""
    head = critic.get_output_embeddings()
    for weight in head.parameters():
        if weight is not critic.get_input_embeddings().weight:
            weight.requires_grad_(False)

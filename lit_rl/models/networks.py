"""The policy, the critic and the frozen models of one run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedTokenizerBase

from lit_rl.backends.portable import Portable
from lit_rl.backends.protocol import Backend
from lit_rl.errors import require, warn
from lit_rl.models.blueprint import Blueprint
from lit_rl.models.check import PROBE_PICTURE, picture_mismatch, plain_by_design, tuned_path_mismatch
from lit_rl.models.lora import is_adapted, unwrap
from lit_rl.models.memory import Plan
from lit_rl.models.packing import Pack
from lit_rl.models.precision import cast_weights, widen_base
from lit_rl.models.publishing import publish
from lit_rl.models.reference import Frozen, Reference
from lit_rl.models.scorer import Scores, TokenScorer
from lit_rl.models.sharding import from_first_rank, shard, whole
from lit_rl.models.towers import with_towers
from lit_rl.models.vision import Vision, require_sight, vision_of
from lit_rl.ranks import Ranks
from lit_rl.types import REFERENCE, Episode


class Networks(nn.Module):
    """Holds what trains as submodules, and the `frozen` models aside, by name.

    Any value head sits on the `critic`, or else on the policy. `reference` keeps the starting policy frozen, and
    `plain` forgoes the tuned path. With a `mesh` to shard over, only rank 0 needs weights, and all take those.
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
        self.backend, self.autocast, self._mesh, self._plain = backend, autocast, mesh, plain
        self.sharded = mesh is not None
        self.visions: list[Vision] = []  # There is one for each distinct tower, with the policy's first.

        def scorer(model: Any, value_head: bool) -> TokenScorer:
            if mesh is None:
                model.to(backend.device)
            self._adopt_vision(model)
            return TokenScorer(model, backend, self._agree_to_tune(model, autocast), value_head, recompute)

        self.policy = scorer(policy, values and critic is None)
        self.critic = None
        if critic is not None:
            _freeze_unused_head(unwrap(critic))
            self.critic = scorer(critic, True)
        if (recompute or self.sharded) and not self.policy.blocks():
            warn(
                f"{type(unwrap(policy)).__name__} marks no block as a GradientCheckpointingLayer, so "
                "activation_checkpointing saves nothing, and FSDP2 gathers the whole model for every pass."
            )
        self.blueprint = Blueprint(policy)
        for each in self.trained:
            self._shard(each)
        self.frozen: dict[str, Frozen] = {}
        if reference:
            self.add_reference()

    def run_on(self, backend: Backend, autocast: torch.dtype | None) -> None:
        """Take the back end and precision of a Trainer, which may not be the one that the networks were built for."""
        self.backend, self.autocast = backend, autocast
        for scorer in self._all:
            scorer.backend = backend
            widen_base(scorer.model, autocast)
        for vision in self.visions:
            vision.run_on(backend.device, autocast)
        if autocast and not self.sharded:
            for scorer in self._copies:
                cast_weights(scorer.model, autocast)

    def expect_pictures(self) -> None:
        """Check, once, that every network takes a picture as its own forward does. All ranks call this together."""
        roles = {"policy": self.policy, "critic": self.critic} | {name: x.copy for name, x in self.frozen.items()}
        for role, scorer in ((role, scorer) for role, scorer in roles.items() if scorer):
            vision, config = vision_of(scorer.model), scorer.model.config
            require_sight(vision, config, role)
            if vision and not vision.in_use:
                require(
                    vision.processor.ids(PROBE_PICTURE) == self.visions[0].processor.ids(PROBE_PICTURE),
                    f"The {role} '{config.name_or_path}' expands a picture to other tokens than the policy does, so it "
                    "can't score the policy's episodes. Use one whose processor is like the policy's.",
                )
                with self.portably():
                    autocast = self.autocast if scorer in self.trained else None
                    problem = picture_mismatch(scorer.to(self.backend.device), vision, autocast)
                require(
                    problem is None,
                    f"With a picture, the {role} departs from transformers' own forward: {problem}. Check that the "
                    "processor is the model's own. If it is, try plain=True, or transformers 5.27.",
                )
                vision.in_use = True

    def forget_pictures(self, rollouts_kept: int | None = None) -> None:
        """Drop the features of a rollout that has ended. See `Vision.forget`."""
        for vision in self.visions:
            vision.forget(rollouts_kept)

    def release_towers(self) -> None:
        for vision in self.visions:
            vision.release()

    def follow(self, plan: Plan) -> None:
        self.backend.micro_batch_tokens = plan.micro_batch_tokens
        for scorer in self.trained:
            scorer.recompute, scorer.limits = plan.recompute, plan.limits

    @property
    def trained(self) -> list[TokenScorer]:
        return [self.policy, self.critic] if self.critic else [self.policy]

    @property
    def reference(self) -> Frozen | None:
        return self.frozen.get(REFERENCE)

    @property
    def tuned(self) -> bool:
        return all(scorer.tuned for scorer in self._all)

    @property
    def packed(self) -> bool:
        return all(scorer.packed for scorer in self._all)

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
        self,
        episodes: Sequence[Episode] | Pack,
        temperature: float,
        entropy: bool = False,
        pad_to: int | None = None,
        logprobs: bool = True,
    ) -> Scores:
        options = {"autocast": self.autocast, "pad_to": pad_to}
        scores = self.policy(episodes, temperature, logprobs=logprobs, entropy=entropy, **options)
        if self.critic is None:
            return scores
        values = self.critic(episodes, logprobs=False, **options).values
        return scores._replace(values=values)

    def score_portably(self, episodes: Sequence[Episode], temperature: float) -> Any:
        """Return the policy's log-probabilities and entropies."""
        with self.portably():
            return self.policy(episodes, temperature, entropy=True, autocast=self.autocast)

    @contextmanager
    def portably(self) -> Iterator[None]:
        """Score without gradients, and without fast paths, which only `fit` checks and compiles."""
        for scorer in self._all:
            scorer.backend = Portable(self.backend.device)
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            for scorer in self._all:
                scorer.backend = self.backend

    def close(self) -> None:
        """Leave the device and spare memory to others. Lightning moves the submodules off it."""
        for scorer in () if self.sharded else self._copies:
            scorer.cpu()
        self.release_towers()
        self.backend.close()

    def add_reference(self) -> None:
        """Take the policy as it is now for the reference."""
        copy = None
        if not is_adapted(self.policy.model):  # An adapter's reference is swapped into the policy itself.
            model = self.blueprint.snapshot(self.autocast, clone=True, device="meta" if self.sharded else None)
            copy = TokenScorer(model, self.backend, self.policy.tuned)
            weights = dict(self.policy.named_parameters())
            self._shard(copy, lambda name, like: whole(weights[name].detach().to(like.dtype)))
        self.frozen[REFERENCE] = Reference(self.policy, copy)

    def add_frozen(self, name: str, model: Any) -> None:
        """Take a copy of the model, which may be one that goes on training."""
        model = Blueprint(model).snapshot(self.autocast or torch.float32, clone=True)
        self._adopt_vision(model)
        copy = TokenScorer(model, self.backend, self._agree_to_tune(model, None))
        self._shard(copy)
        self.frozen[name] = Frozen(copy)

    def save_pretrained(
        self, folder: str | Path, tokenizer: PreTrainedTokenizerBase, adapter: bool, write: bool
    ) -> None:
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

    @property
    def _all(self) -> list[TokenScorer]:
        return self.trained + self._copies

    def _shard(self, scorer: TokenScorer, fetch: Callable[[str, Tensor], Tensor] | None = None) -> None:
        """Shard the weights, if the run does. They are rank 0's, unless `fetch` gives others."""
        if self._mesh is not None:
            fetch = fetch or (lambda _, weight: from_first_rank(weight, self.backend.device))
            shard(scorer, scorer.blocks(), self._mesh, self.autocast, fetch)

    def _adopt_vision(self, model: Any) -> None:
        """Let networks with equal towers share their features. A tower isn't sharded, as a rank may have no picture."""
        if not (vision := vision_of(model)):
            return
        for weight in vision.weights.values() if self.sharded else ():
            value = from_first_rank(weight, self.backend.device).cpu()
            if weight.is_meta:
                torch.utils.swap_tensors(weight, nn.Parameter(value, weight.requires_grad))
            else:
                weight.data = value
        if known := next(filter(vision.equals, self.visions), None):
            unwrap(model).towers.vision = known
        else:
            vision.run_on(self.backend.device, self.autocast)
            self.visions.append(vision)

    def _agree_to_tune(self, model: Any, autocast: torch.dtype | None) -> bool:
        """Say whether the model takes the tuned path. When sharding, only rank 0 has weights to try it with."""
        ranks = Ranks.of_process() if self.sharded else Ranks()
        return ranks.gather(not (self._plain or ranks.rank) and _can_tune(model, autocast))[0]


def _can_tune(model: Any, autocast: torch.dtype | None) -> bool:
    if plain_by_design(model):
        return False
    mismatch = tuned_path_mismatch(model, autocast)
    if mismatch:
        warn(f"{type(unwrap(model)).__name__} runs on the slower plain path, with the same results: {mismatch}.")
    return mismatch is None


def _freeze_unused_head(critic: Any) -> None:
    """Freeze a critic's language head, which gets no gradient, since DDP waits for one from every trainable weight."""
    head = critic.get_output_embeddings()
    for weight in head.parameters():
        if weight is not critic.get_input_embeddings().weight:
            weight.requires_grad_(False)

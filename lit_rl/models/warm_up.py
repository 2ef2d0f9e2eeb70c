"""The start-up check of scoring's fast paths. It runs every shape that training will, so nothing compiles later."""

import torch
from torch import Tensor

from lit_rl.backends.portable import Portable
from lit_rl.models.check import keep_sound_paths, logprob_gap, probe_batches, tolerance
from lit_rl.models.networks import Networks
from lit_rl.models.sharding import local
from lit_rl.ranks import Ranks
from lit_rl.types import Episode

VALUES_COMPARED = 1024  # of each gradient, since two sets of whole ones might not fit


def warm_up(networks: Networks, ranks: Ranks, temperature: float, entropy: bool, old_policy: bool) -> None:
    """Compare scores and gradients with the portable back end's. `old_policy` adds its pass without gradients."""
    backend, policy = networks.backend, networks.policy.model
    if not networks.policy.tuned or all(path in backend.off for path in backend.scoring_paths):
        return
    unit = backend.length_unit
    most = tolerance(policy, networks.autocast)
    # Where rows are padded anyway, the probes are long enough for attention to take some squares of its mask whole.
    batches = probe_batches(policy, min(300, unit - 32), [x.copy.model for x in networks.frozen.values() if x.copy])
    lengths = range(unit, backend.micro_batch_tokens + unit, unit) if unit > 1 else [1]

    def results(length: int) -> list[Tensor]:
        return [torch.cat(part) for part in zip(*(results_of(episodes, length) for episodes in batches), strict=True)]

    def results_of(episodes: list[Episode], length: int) -> tuple[Tensor, Tensor]:
        networks.zero_grad()
        scores = networks(episodes, temperature, entropy, length)
        torch.cat([score for score in scores if score is not None]).mean().backward()
        gradients = [local(weight.grad).flatten() for weight in networks.parameters() if weight.grad is not None]
        sample = torch.cat([gradient[:: 1 + len(gradient) // VALUES_COMPARED].float() for gradient in gradients])
        networks.zero_grad()
        logprobs = [scores.logprobs.detach()]
        with torch.no_grad():
            if old_policy:
                logprobs.append(networks(episodes, temperature, entropy, length).logprobs)
            for frozen in networks.frozen.values():
                with frozen.scorer(backend.device, networks.autocast) as scorer:
                    logprobs.append(scorer(episodes, temperature, pad_to=length).logprobs)
        return torch.cat(logprobs), sample

    networks.run_on(Portable(backend.device), networks.autocast)
    try:
        expected_logprobs, expected = results(1)
    finally:
        networks.run_on(backend, networks.autocast)
    backend.close()  # the portable back end's gradients lay elsewhere than ours will

    def fault_at(length: int) -> str | None:
        logprobs, found = results(length if backend.length_unit > 1 else 1)
        finite = expected.isfinite()
        error, size = (x.where(finite, 0).norm().item() for x in (found - expected, expected))
        wrong = None if error <= min(0.5, 5 * most) * size else f"its gradients were off by {error / (size or 1):.0%}"
        return logprob_gap(logprobs, expected_logprobs, most) or wrong

    # All lengths run even after a fault, since sharded ranks must make equally many passes.
    keep_sound_paths(backend, backend.scoring_paths, lambda: next(filter(None, [*map(fault_at, lengths)]), None), ranks)

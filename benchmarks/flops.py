"""The arithmetic that a step can't avoid, and the rate at which this machine can do it."""

from functools import partial

import torch

from lit_rl.backends.hardware import matmul_rate
from lit_rl.models.layers import caching_layers
from lit_rl.models.scorer import blocks_of


def forward_flops(model, completions, with_head=True):
    """One pass over `(prompt, number of action tokens)` pairs.

    Each distinct prompt runs once, attention is causal, and the head runs for action tokens only. Recurrences and
    vision towers are left out.
    """
    config = model.config.get_text_config()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    body = sum(weight.numel() for block in blocks_of(model) for weight in block.parameters() if weight.ndim > 1)
    prompts = [len(prompt) for prompt in {prompt for prompt, _ in completions}]
    tokens = sum(prompts) + sum(n - 1 for _, n in completions)  # the last action is never fed back
    pairs = sum(p * (p + 1) / 2 for p in prompts) + sum((n - 1) * (len(prompt) + n / 2) for prompt, n in completions)
    attention = 4 * pairs * config.num_attention_heads * head_dim * len(caching_layers(config))
    head = 2 * model.get_output_embeddings().weight.numel() * sum(n for _, n in completions)
    return 2 * body * tokens + attention + with_head * head


def necessary_flops(module, rollout):
    """Sampling, the reference if there is one, and training (three forwards' worth) on the episodes with an advantage.

    A critic adds its own training, and one pass for the old values. Reward models are left out.
    """
    forward, has_reference = partial(forward_flops, module.networks.policy.model), module.networks.reference is not None
    sampled = [(episode.prompt_input, episode.action_length) for episode in rollout.episodes]
    useful = rollout.spans.count(rollout.flat.advantages != 0).tolist()
    trained = [each for each, moves in zip(sampled, useful, strict=True) if moves or has_reference]
    critic = 4 * forward(sampled, with_head=False) if module.networks.critic else 0
    return (1 + has_reference) * forward(sampled) + 3 * forward(trained) + critic


def best_matmul_rate(device, precision):
    dtype = torch.bfloat16 if "bf16" in precision else torch.float32
    if device.type != "cpu" or dtype != torch.bfloat16:
        return matmul_rate(device, dtype)
    from lit_rl.backends.cpu.matmul import product  # which can be faster than torch's

    return max(matmul_rate(device, dtype), matmul_rate(device, dtype, product))

"""The arithmetic that a step can't avoid, and the rate at which this machine can do it."""

import torch

from benchmarks.measure import now
from lit_rl.backends.cpu.matmul import product


def necessary_flops(module, rollout):
    """Each distinct prompt and each action token once a pass, the head on action tokens only, and causal attention.

    The passes are sampling, the reference if there is one, and training (three forwards' worth) on the episodes with
    an advantage. A critic adds its own training, and one pass for the old values. Reward models are left out.
    """
    model = module.networks.policy.model
    config, head = model.config, model.get_output_embeddings().weight.numel()
    body = sum(weight.numel() for block in module.networks.policy.blocks() for weight in block.parameters())

    def forward(episodes, with_head=True):
        prompts = [len(prompt) for prompt in {episode.prompt_ids for episode in episodes}]
        shapes = [(len(episode.prompt_ids), len(episode.action_ids)) for episode in episodes]
        actions = sum(length for _, length in shapes)
        pairs = sum(p * p / 2 for p in prompts) + sum(n * (p + n / 2) for p, n in shapes)
        attention = 4 * pairs * config.hidden_size * config.num_hidden_layers
        return 2 * body * (sum(prompts) + actions - len(episodes)) + attention + with_head * 2 * head * actions

    episodes, has_reference = rollout.episodes, module.networks.reference is not None
    useful = (rollout.advantages != 0).any(dim=1).tolist()
    trained = [episode for episode, moves in zip(episodes, useful, strict=True) if moves or has_reference]
    critic = 4 * forward(episodes, with_head=False) if module.networks.critic else 0
    return (1 + has_reference) * forward(episodes) + 3 * forward(trained) + critic


def matmul_rate(precision):
    """FLOPs a second in the best of 20 large matrix products by torch and 20 by lit_rl, which can be faster."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if "bf16" in precision else torch.float32)
    seconds = []
    for multiply in (torch.mm, product) * 20:
        start = now()
        multiply(matrix, matrix.T)
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds)

"""The bytes that decoding must read."""

from lit_rl.models.layers import cached_bytes
from lit_rl.models.scorer import blocks_of


def decoding_bytes(model, completions):
    """For `(prompt_ids, number of action tokens)` pairs, decoded in one batch and in the model's type.

    Each token position reads the weights once, each distinct prompt's keys and values once, and each row's own. It
    reads and writes a row's recurrent states, which are in fp32.
    """
    parts = [*blocks_of(model), model.get_output_embeddings()]
    weights = sum(weight.nbytes for part in parts for weight in part.parameters())
    longest = dict(sorted(completions))  # of each prompt's completions
    cached = sum(len(prompt) * n for prompt, n in longest.items()) + sum(n * (n - 1) // 2 for _, n in completions)
    mixers = [part for part in model.modules() if hasattr(part, "head_k_dim")]
    states = 2 * 4 * sum(x.num_v_heads * x.head_k_dim * x.head_v_dim for x in mixers) * sum(n for _, n in completions)
    return weights * max(longest.values()) + states + cached * cached_bytes(model.config, model.dtype.itemsize)

"""A model's tokens: those that end a turn, and those that were added, for which its embeddings were resized."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.models.lora import unwrap


def vocabulary(model: Any) -> int:
    return model.config.get_text_config().vocab_size


def end_tokens(model: Any) -> list[int]:
    """Return the end tokens that the model's configs name, the generation config's first. A template may have more."""
    configs = model.generation_config, model.config.get_text_config()
    named = (getattr(config, "eos_token_id", None) for config in configs)
    return [token for ids in named for token in ([ids] if isinstance(ids, int) else ids or ())]


def require_known(model: Any, ids: Iterable[int]) -> None:
    """Refuse tokens without an embedding. Only those that occur count, since some tokenizers have tokens to spare."""
    token, size = max(ids, default=0), len(model.get_input_embeddings().weight)
    require(
        token < size,
        f"The text has the token with id {token}, but the model has embeddings for only {size} tokens. If you added "
        "it to the tokenizer, call model.resize_token_embeddings(len(tokenizer)), and give that model as the policy.",
    )


def resize(model: Any, size: int) -> None:
    """Make room for saved embeddings."""
    if size != vocabulary(model):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model.resize_token_embeddings(size, mean_resizing=False)


def keep_embeddings(model: Any) -> None:
    """Note that the model's embeddings are not those of the base that it names. Frozen or not, they are then saved."""
    unwrap(model).keeps_embeddings = True


def kept_embeddings(model: Any) -> set[Tensor]:
    """Return the frozen embedding weights that the base model lacks."""
    model = unwrap(model)
    layers = (model.get_input_embeddings(), model.get_output_embeddings()) if "keeps_embeddings" in vars(model) else ()
    return {weight for layer in layers for weight in layer.parameters() if not weight.requires_grad}

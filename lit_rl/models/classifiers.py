"""Reward models, which are sequence classifiers, in the form of the language models that the rest of lit_rl runs."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from lit_rl.errors import require
from lit_rl.models.lora import is_adapted, unwrap


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def as_language_model(given: Any, empty: Any, described: str) -> Any:
    """Move a classifier's body into an `empty` language model, and its head's weight into that model's frozen `score`.

    The language head is only tied to the embeddings, so it takes no memory. Any adapter stays in place.
    """
    classifier = unwrap(given)
    body = classifier.base_model
    head, *others = (part for part in classifier.children() if part is not body and list(part.parameters()))
    linear = isinstance(getattr(head, "original_module", head), nn.Linear) and head.bias is None  # peft wraps it
    require(
        linear and not others and not classifier.config.is_encoder_decoder,
        f"{described} is a {type(classifier).__name__}, and not a decoder with one linear layer for its head. Use a "
        "reward model of the policy's family, or a language model.",
    )
    require(
        len(head.weight) == 1,
        f"{described} has {len(head.weight)} outputs. Use a reward model with one output, or a language model.",
    )
    vars(empty).update({name: value for name, value in vars(classifier).items() if not name.startswith("_")})
    setattr(empty, empty.base_model_prefix, body)
    unused = empty.get_output_embeddings()
    unused.weight, unused.bias = empty.get_input_embeddings().weight, None
    empty.score = head.weight.requires_grad_(False)
    if not is_adapted(given):
        return empty
    given.base_model.model = empty
    return given

"""Reward models, which are sequence classifiers, in the form of the language models that the rest of lit_rl runs."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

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
    _tie_language_head(empty)
    empty.score = head.weight.requires_grad_(False)
    if not is_adapted(given):
        return empty
    given.base_model.model = empty
    return given


def is_reward_model(model: Any) -> bool:
    return hasattr(unwrap(model), "score")


def make_reward_model(model: Any) -> None:
    """Have a language model's `score` train, in fp32. If it has none, it gets one of zeros."""
    model = unwrap(model)
    head = _tie_language_head(model)
    score = model.score if is_reward_model(model) else head.weight.new_zeros(1, head.weight.shape[1])
    model.score = nn.Parameter(score.detach().float())


def empty_classifier(config: PreTrainedConfig) -> Any:
    """Return the sequence classifier with one output of a model's family, without weights."""
    classifier = None
    if type(config) in AutoModelForSequenceClassification._model_mapping:
        config = deepcopy(config)
        config.num_labels = 1
        with torch.device("meta"):
            classifier = AutoModelForSequenceClassification.from_config(config)
    require(
        hasattr(classifier, "score"),
        f"transformers has no sequence classifier that reads a {config.model_type} model's last token, so it could not "
        "load the reward model. Use a decoder of another family.",
    )
    return classifier


def as_classifier(model: Any, pad_id: int) -> Any:
    """Move a reward model's body and `score` into transformers' classifier, whose config says how it reads a text."""
    classifier = empty_classifier(model.config)
    setattr(classifier, classifier.base_model_prefix, model.base_model)
    classifier.score.weight = model.score
    classifier.config.get_text_config().pad_token_id = pad_id
    classifier.config.append_eos = True
    return classifier


def _tie_language_head(model: Any) -> Any:
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)  # peft may have wrapped it.
    head.weight, head.bias = model.get_input_embeddings().weight, None
    return head

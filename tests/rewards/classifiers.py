"""A tiny sequence classifier on the disk."""

import torch
import transformers

from tests.support.tiny import DECODER, FAMILIES, make_tokenizer

LABELS = {0: "bad", 1: "good"}


def make_classifier(family="bert", pad=0, **overrides):
    settings = {**FAMILIES.get(family, DECODER), "vocab_size": len(make_tokenizer()), "id2label": LABELS, **overrides}
    config = transformers.AutoConfig.for_model(family, pad_token_id=pad, eos_token_id=1, bos_token_id=None, **settings)
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(config)  # in training mode, with dropout

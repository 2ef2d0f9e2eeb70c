"""A tiny random model and a real processor of each family that sees, made offline.

`EVERYWHERE` names those whose processors load without torchvision. The others are for `make test-kernels`'s
environment, and `FAMILY_PARAMS` skips them elsewhere. Each template writes ChatML around its family's own placeholder.
"""

import copy
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.support import families, tiny

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Sight:
    """What a family adds to its language model in order to see."""

    family: families.Family
    placeholder: str  # what its template writes for a picture
    tokens: dict  # its special tokens, by the tokenizer's names for them. `image_token` takes the features
    processor: Callable  # takes the tokenizer and the template
    ids: dict = field(default_factory=dict)  # which of `tokens` its config names, beside `image_token_id`
    torchvision: bool = False


def smol(kind):
    tower = families.TOWER | {"image_size": 16}
    family = families.Family("llama", {}, kind.lower(), {"vision_config": tower, "scale_factor": 2})
    tokens = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    tokens |= {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
    tokens |= {f"tile_{row}_{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}

    def processor(tokenizer, template):
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        parts = [getattr(transformers, f"{kind}ImageProcessorPil")(**sizes), tokenizer]
        parts += [transformers.SmolVLMVideoProcessor()] if kind == "SmolVLM" else []
        return getattr(transformers, f"{kind}Processor")(*parts, image_seq_len=4, chat_template=template)

    return Sight(family, "<image>", tokens, processor, torchvision=kind == "SmolVLM")


def qwen(name):
    tokens = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokens |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}

    def processor(tokenizer, template):
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
        return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), template)

    ids = {f"{token}_id": token for token in tokens}
    family = families.FAMILIES[name]
    tower = family.outer["vision_config"] | {"depth": 2, "num_heads": 2, "initializer_range": 0.2}
    family = families.Family(family.model_type, family.text, family.outer_type, {"vision_config": tower})
    return Sight(family, "<|vision_start|><|image_pad|><|vision_end|>", tokens, processor, ids, torchvision=True)


def gemma3():
    tokens = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}

    def processor(tokenizer, template):
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=16)

    family = families.FAMILIES["Gemma 3"]  # with a picture that is longer than its window
    family = families.Family(family.model_type, family.text, "gemma3", family.outer | {"mm_tokens_per_image": 16})
    ids = {"boi_token_index": "boi_token", "eoi_token_index": "eoi_token"}
    return Sight(family, "<start_of_image>", tokens, processor, ids)


def gemma4(name):
    tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
    tokens |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}

    def processor(tokenizer, template):
        images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
        sounds, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
        return transformers.Gemma4Processor(sounds, images, tokenizer, videos, template, image_seq_length=70)

    family = families.FAMILIES[name]
    tower = family.outer["vision_config"] | {"pooling_kernel_size": 2, "position_embedding_size": 160}
    family = families.Family(family.model_type, family.text, "gemma4", {"vision_config": tower})
    ids = {f"{token}_id": token for token in ("boi_token", "eoi_token", "video_token", "audio_token")}
    return Sight(family, "<|image|>", tokens, processor, ids, torchvision=True)


def mistral3():
    tokens = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}

    def processor(tokenizer, template):
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
        return transformers.PixtralProcessor(images, tokenizer, 4, 2, template)

    family = families.FAMILIES["Mistral 3"]
    outer = {"vision_config": families.TOWER | {"image_size": 32}, "tie_word_embeddings": False}
    return Sight(families.Family(family.model_type, family.text, "mistral3", outer), "[IMG]", tokens, processor)


def llava():
    """A family that the tuned path doesn't know."""

    def processor(tokenizer, template):
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
        settings = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(images, tokenizer, patch_size=4, chat_template=template, **settings)

    outer = {"vision_config": families.TOWER | {"image_size": 8}, "vision_feature_layer": -1}
    return Sight(families.Family("llama", {}, "llava", outer), "<image>", {"image_token": "<image>"}, processor)


FAMILIES = {
    "Idefics3": smol("Idefics3"),  # the class of SmolVLM-256M-Instruct
    "SmolVLM": smol("SmolVLM"),  # that of SmolVLM2
    "Qwen3-VL": qwen("Qwen3-VL"),
    "Qwen3.5": qwen("Qwen3.5"),
    "Gemma 3": gemma3(),
    "Gemma 4": gemma4("Gemma 4"),  # with per-layer inputs
    "Gemma 4 MoE": gemma4("Gemma 4 MoE"),  # with two-way attention inside a picture
    "Mistral 3": mistral3(),
    "LLaVA": llava(),
}
EVERYWHERE = [name for name, sight in FAMILIES.items() if not sight.torchvision]
needs_torchvision = pytest.mark.skipif(not find_spec("torchvision"), reason="its processor needs torchvision")
FAMILY_PARAMS = [pytest.param(name, marks=() if name in EVERYWHERE else needs_torchvision) for name in FAMILIES]


def make_tokenizer(name="Idefics3", characters=string.printable[:97]):
    """`tiny`'s tokenizer with the family's special tokens and a template that takes pictures."""
    sight = FAMILIES[name]
    template = TEMPLATE.replace("PLACEHOLDER", sight.placeholder)
    core = tiny.make_tokenizer(characters).backend_tokenizer
    special = {"eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"} | sight.tokens
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=tiny.SPECIAL[3:], chat_template=template, **special
    )


def make_processor(name="Idefics3", tokenizer=None):
    tokenizer = tokenizer or make_tokenizer(name)
    return FAMILIES[name].processor(tokenizer, tokenizer.chat_template)


def make_model(name="Idefics3", tokenizer=None, seed=0, **overrides):
    """`overrides` are settings of the language model."""
    sight, tokenizer = FAMILIES[name], tokenizer or make_tokenizer(name)
    family = sight.family
    ends = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    settings = copy.deepcopy(tiny.DECODER | ends | {"vocab_size": len(tokenizer)} | family.text | overrides)
    text = transformers.AutoConfig.for_model(family.model_type, **settings)
    ids = {key: tokenizer.convert_tokens_to_ids(sight.tokens[token]) for key, token in sight.ids.items()}
    outer = copy.deepcopy(family.outer) | ids | ({"pad_token_id": 0} if "scale_factor" in family.outer else {})
    config = transformers.AutoConfig.for_model(family.outer_type, text_config=text, **outer)
    config.image_token_id = tokenizer.convert_tokens_to_ids(sight.tokens["image_token"])
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        for key, weight in model.named_parameters():
            # Some projectors start at 0, and most towers so near it that all pictures would look alike.
            if weight.ndim > 1 and not any(part in key for part in ("language_model", "text_model", "lm_head")):
                weight.data.normal_(std=0.2)
    return model


def save_model(folder, name="Idefics3", tokenizer=None, **overrides):
    """Write a Hugging Face folder with its processor, and return its path as a policy's name.

    transformers reads Qwen3.5's tokenizer as a byte-level one, so loaded from here it drops whitespace.
    """
    tokenizer = tokenizer or make_tokenizer(name)
    make_model(name, tokenizer, **overrides).save_pretrained(folder)
    make_processor(name, tokenizer).save_pretrained(folder)
    return str(folder)


def make_image(seed=0, size=(24, 16)):
    """A PIL image of a few random patches of colour. `size` is its width and height."""
    colours = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)

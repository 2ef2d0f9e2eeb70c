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

from lit_rl import GRPO, RLDataModule
from lit_rl.envs import StepResult
from lit_rl.models.towers import with_towers
from tests.support import families, tiny
from tests.support.runs import make_module

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

M_ROPE = {"rope_type": "default", "mrope_section": [2, 1, 1]}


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


def qwen(family, kind="Qwen3VL", **tower):
    tokens = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokens |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}

    def processor(tokenizer, template):
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
        videos = transformers.Qwen3VLVideoProcessor() if kind == "Qwen3VL" else transformers.Qwen2VLVideoProcessor()
        return getattr(transformers, f"{kind}Processor")(images, tokenizer, videos, template)

    ids = {f"{token}_id": token for token in tokens}
    tower = families.QWEN3_5_TOWER["vision_config"] | {"depth": 2, "num_heads": 2} | tower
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
    family = families.Family(family.model_type, family.text, "mistral3", outer)
    return Sight(family, "[IMG]", tokens, processor, torchvision=True)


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
    "Qwen2.5-VL": qwen(
        families.Family("qwen2_5_vl_text", {"rope_parameters": M_ROPE}, "qwen2_5_vl"), "Qwen2_5_VL", window_size=16
    ),
    "Qwen3-VL": qwen(families.FAMILIES["Qwen3-VL"], deepstack_visual_indexes=[0, 1]),
    "Qwen3-VL-MoE": qwen(
        families.Family("qwen3_vl_moe_text", families.FAMILIES["Qwen3-VL"].text | families.EXPERTS, "qwen3_vl_moe"),
        deepstack_visual_indexes=[0],
    ),
    "Qwen3.5": qwen(families.FAMILIES["Qwen3.5"]),
    "Qwen3.5-MoE": qwen(families.FAMILIES["Qwen3.5-MoE"]),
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
    """`overrides` are settings of the language model. It has one more embedding than tokens, for `own_logits`."""
    sight, tokenizer = FAMILIES[name], tokenizer or make_tokenizer(name)
    family = sight.family
    ends = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    settings = copy.deepcopy(tiny.DECODER | ends | {"vocab_size": len(tokenizer) + 1} | family.text | overrides)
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


def question(seed, size=(24, 16), text="ab"):
    """A row of data with a picture."""
    return {"prompt": [{"role": "user", "content": text}], "image": make_image(seed, size)}


class Shows:
    """Answers a first turn with one of two tall pictures, according to the turn's length."""

    def reset(self, row, seed):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        parts = [{"type": "image", "image": make_image(100 + len(text) % 2, (16, 32))}, {"type": "text", "text": "c"}]
        return StepResult([{"role": "user", "content": parts}], text.count("a"), done=self.turns == 2)


def own_logits(model, processor, given):
    """The reference: transformers' own forward of one input, on what its processor makes of all the pictures at once.

    That forward would take a sampled placeholder for a picture's, so the pictures' tokens get the spare id for a while.
    """
    model, ids = with_towers(model), torch.tensor([given.ids])
    config = model.config
    usual, spare = config.image_token_id, config.get_text_config().vocab_size - 1
    inputs = {}
    if given.media:
        images = [picture.open() for picture in given.pictures]
        inputs = dict(processor(images=[images], text=[processor.image_token * len(images)], return_tensors="pt"))
    for item in given.media:
        own = ids[0, item.start : item.start + item.length]
        own[own == usual] = spare
    if config.model_type == "gemma4":  # which reads any placeholder that has no features as padding
        ids[ids == usual] = config.text_config.pad_token_id
    inputs |= {name: (ids == spare).long() for name in ("token_type_ids", "mm_token_type_ids") if name in inputs}
    config.image_token_id = spare
    try:
        return model(**inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, use_cache=False).logits[0]
    finally:
        config.image_token_id = usual


def own_logprobs(model, processor, episodes, temperature=1.0):
    """The log-probabilities of the episodes' actions, by `own_logits`."""

    def logprobs(episode):
        logits = own_logits(model, processor, episode.input.without_last())[len(episode.prompt_ids) - 1 :]
        policy = torch.distributions.Categorical(logits=logits[torch.tensor(episode.action_mask)] / temperature)
        return policy.log_prob(torch.tensor(episode.action_ids))

    return torch.cat([logprobs(episode) for episode in episodes])


TEXT = {"prompt": [{"role": "user", "content": "ab"}], "image": None}
ROWS = [question(0), question(1), TEXT]  # The words are the same.


def letters(completions):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [sum(letter in "abc" for letter in text) - 0.1 * len(text) for text in texts]


def saved(name="Idefics3", folder="model", **options):
    """Save a model with few characters, so that it stops often and rounding flips no draw."""
    return save_model(folder, name, make_tokenizer(name, tiny.FEW_CHARACTERS), **options)


def seeing_module(algorithm=GRPO, name="Idefics3", policy="model", **settings):
    defaults = {"tokenizer": make_tokenizer(name, tiny.FEW_CHARACTERS), "rewards": letters, "group_size": 3}
    return make_module(algorithm, policy, **defaults | settings)


def data(rows=ROWS, **settings):
    return RLDataModule(**{"train": rows, "batch_size": len(rows), "shuffle": False} | settings)

"""Vision and audio towers, which never train. They wait on the host, outside the module tree.

The model keeps the class that it was published in, so every other weight keeps its name.
"""

from copy import deepcopy
from typing import Any, Self

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from lit_rl.models.lora import unwrap

PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"


class Towers(dict[str, nn.Module]):
    """A model's towers, by name. The model's copies share them."""

    vision: Any = None  # the `Vision` that runs them on pictures

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def auto_class(config: PreTrainedConfig) -> Any:
    """Return the auto class that loads a model in the class that it was published in."""
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    with_tower = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    saved_without = any(name != with_tower and name.endswith("ForCausalLM") for name in config.architectures or ())
    return AutoModelForImageTextToText if with_tower and not saved_without else AutoModelForCausalLM


def find_towers(model: Any) -> Towers:
    """Find all that lies beside the language model and its head in a transformers model."""
    if model.config.is_encoder_decoder or model.config.get_text_config() is model.config:
        return Towers()
    text = model.get_decoder(), model.get_output_embeddings()

    def beside(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
        found: dict[str, nn.Module] = {}
        for name, part in module.named_children():
            if part in text or hasattr(part, "vocab_offset"):  # Gemma 3n embeds some ids outside its language model
                continue
            around = any(inner in text for inner in part.modules())
            found |= beside(part, f"{prefix}{name}.") if around else {prefix + name: part}
        return found

    return Towers() if model in text else Towers(beside(model, ""))


def without_towers(model: Any) -> Any:
    """Return new outer modules around the same language model. The model given may be the user's, and stays whole."""
    towers = find_towers(unwrap(model))
    if not towers:
        return model
    model = _with_parts(model, dict.fromkeys(towers))
    unwrap(model).towers = towers
    for tower in towers.values():
        if not any(weight.is_meta for weight in tower.parameters()):
            tower.cpu()
    return model


def with_towers(model: Any, clone: bool = False) -> Any:
    """Undo `without_towers`, in new outer modules."""
    towers = vars(unwrap(model)).get("towers")
    if not isinstance(towers, Towers):
        return model
    model = _with_parts(model, deepcopy(dict(towers)) if clone else towers)
    del unwrap(model).towers
    return model


def vision_alone(model: Any) -> Any:
    """Take a model without its towers. Return a new body that has those for pictures, and no language model."""
    inner = unwrap(model)
    decoder = next(name for name, part in inner.named_modules() if part is inner.get_decoder())
    towers = {name: tower for name, tower in inner.towers.items() if "audio" not in name}
    return _with_parts(inner, towers | {decoder: None}).base_model


def _with_parts(model: Any, parts: dict[str, Any]) -> Any:
    inner = unwrap(model)
    shared = [inner.get_decoder(), inner.get_output_embeddings(), *find_towers(inner).values(), *model.parameters()]
    shared += [inner.config, inner.generation_config, getattr(model, "peft_config", None)]
    model = deepcopy(model, {id(part): part for part in shared})
    for name, part in parts.items():
        parent, _, own_name = name.rpartition(".")
        setattr(unwrap(model).get_submodule(parent), own_name, part)
    return model

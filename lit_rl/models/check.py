"""The start-up check that decides between the tuned path and the plain one."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from lit_rl.models.attention import Layer, hidden_states, layout_attention
from lit_rl.models.decoding import TunedDecoder
from lit_rl.models.lora import unwrap
from lit_rl.models.network import Network
from lit_rl.models.packing import PackedRow
from lit_rl.types import Episode, Sample, Step


def plain_by_design(model: Any) -> bool:
    """Whether the model is an encoder-decoder or has recurrent layers, which the tuned path doesn't cover."""
    return model.config.is_encoder_decoder or any(
        hasattr(layer, "recurrent_states") for layer in DynamicCache(config=model.config).layers
    )


@torch.no_grad()
def tuned_path_mismatch(model: Any) -> str | None:
    """How the tuned path's shortcuts depart from the model's own forward, or `None` if they don't."""
    inner = unwrap(model)
    if type(inner.get_output_embeddings()) is not nn.Linear:
        return "its head is not a plain linear layer"
    episodes = _probe_episodes(len(inner.get_output_embeddings().weight))
    expected = Network(model, tuned=False)(episodes).logprobs
    try:
        if _hides_a_window(inner):
            return "it limits attention in a way that it doesn't report"
        found = {"scoring": Network(model, tuned=True)(episodes).logprobs, "decoding": _decode(inner, episodes)}
    except Exception as error:  # whatever a model does with arguments that it doesn't expect
        return f"it raised {type(error).__name__}: {error}"
    tolerance = _tolerance(model)
    for shortcut, logprobs in found.items():
        gap = (logprobs - expected).abs().max().item()
        if not gap <= tolerance:
            return f"{shortcut} differs from its own forward by {gap:.2g} nats"
    return None


def _tolerance(model: Any) -> float:
    """How many nats rounding may explain. `set_float32_matmul_precision` lets products in fp32 round their operands."""
    products = {torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision}
    if "bf16" in products or any(weight.dtype.itemsize == 2 for weight in model.parameters()):
        return 0.5
    return 0.05 if "tf32" in products else 2e-3


def _probe_episodes(vocabulary: int) -> list[Episode]:
    def tokens(first: int, count: int) -> tuple[int, ...]:
        return tuple((first + 7 * place) % vocabulary for place in range(count))

    prompts = [tokens(101, 6), tokens(101, 6), tokens(202, 3)]
    return [
        Episode(Sample(row, ""), row, "", prompt, (Step(0, action_ids=tokens(300 + row, 3)),))
        for row, prompt in enumerate(prompts)
    ]


def _decode(model: Any, episodes: list[Episode]) -> Tensor:
    decoder = TunedDecoder(model, [episode.prompt_ids for episode in episodes], token_budget=64)
    actions = torch.tensor([episode.action_ids for episode in episodes], device=model.device)
    count, length = actions.shape
    logits = [decoder.begin(range(count), [()] * count, [0] * count, length)]
    logits += [decoder.step(actions[:, place]) for place in range(length - 1)]
    return torch.stack(logits, dim=1).log_softmax(dim=-1).gather(2, actions[..., None]).flatten()


def _hides_a_window(model: Any) -> bool:
    """A window is far wider than the probe episodes, so ask the layers whether they know of theirs."""
    windows: dict[int, int | None] = {}

    class Recorder(PackedRow):
        def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            windows[layer.index] = layer.window
            return super().attend(layer, query, key, value)

    row = Recorder([(0,)], model.device)
    with layout_attention(model):
        hidden_states(model, row.ids, row.positions, row)
    sliding = DynamicCache(config=model.config).is_sliding
    return sliding != [windows.get(index, 0) is not None for index in range(len(sliding))]

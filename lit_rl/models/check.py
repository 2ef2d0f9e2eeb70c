"""The start-up checks: the tuned path against the model's own forward, and fast paths against the portable back end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.backends.portable import Portable
from lit_rl.backends.portable.delta import delta_rule
from lit_rl.backends.protocol import Backend
from lit_rl.errors import LitRLError, summarise
from lit_rl.keys import generator
from lit_rl.models.attention import attention_calls
from lit_rl.models.layers import caching_layers
from lit_rl.models.lora import unwrap
from lit_rl.models.scorer import TokenScorer
from lit_rl.models.seeing import token_types_name
from lit_rl.models.vision import Vision, vision_of
from lit_rl.ranks import Ranks
from lit_rl.types import Episode, Media, Picture, Sample, Step

Fault = Callable[[], str | None]  # runs something, and says how its result is wrong
PROBE_PICTURE = Picture(b"P6 96 64 255 " + generator(()).bytes(96 * 64 * 3))  # noise, as a PPM file


def plain_by_design(model: Any) -> bool:
    """Return whether the model is an encoder-decoder or has no attention at all, which the tuned path doesn't cover."""
    return model.config.is_encoder_decoder or not caching_layers(model.config)


def describe_path(policy: TokenScorer, asked_for_plain: bool) -> str:
    name = type(unwrap(policy.model)).__name__
    if policy.tuned:
        hybrid = "" if policy.packed else " Its recurrent layers are trained on padded batches."
        return f"{name} takes the tuned path, on the {policy.backend.name} back end.{hybrid}"
    if asked_for_plain:
        return f"{name} takes the plain path, as `plain` is set."
    reason = "covers only decoders with attention" if plain_by_design(policy.model) else "failed its start-up check"
    return f"{name} takes the plain path, as the tuned one {reason}."


@torch.no_grad()
def tuned_path_mismatch(model: Any, autocast: torch.dtype | None) -> str | None:
    """Say how the tuned path's shortcuts depart from the model's own forward, or return `None` if they don't."""
    inner = unwrap(model)
    backend = Portable(model.device)
    if type(inner.get_output_embeddings()) is not nn.Linear:
        return "its head is not a plain linear layer"
    if all(weight.dtype == torch.float32 for weight in model.parameters()):
        autocast = None  # for a finer comparison
    episodes = probe_episodes(model)
    expected = own_logprobs(model, backend, episodes, autocast=autocast)

    def fault() -> str | None:
        with torch.autocast(backend.device.type, autocast, enabled=bool(autocast)):
            windows = {call.layer.index: call.layer.window for call in attention_calls(inner)}
        # A window is far wider than the probe episodes, so ask the layers whether they know of theirs.
        layers = caching_layers(model.config).items()
        if any(layer.is_sliding != (windows.get(index, 0) is not None) for index, layer in layers):
            return "it limits attention in a way that it doesn't report"
        found = TokenScorer(model, backend, tuned=True)(episodes, autocast=autocast).logprobs
        return logprob_gap(found, expected, tolerance(model, autocast))

    return _caught(fault)


def picture_mismatch(scorer: TokenScorer, vision: Vision, autocast: torch.dtype | None) -> str | None:
    """Say how a scorer departs from the model's own way of taking a picture. Sharded ranks must all call this."""
    model, device = unwrap(scorer.model), scorer.backend.device
    image_token = model.config.image_token_id
    words = tuple(token for token in probe_episodes(model)[0].prompt_ids if token != image_token)
    episode = _with_picture(Episode(Sample(0, ""), 0, "", words[:2], (Step(0, action_ids=words[2:]),)), vision)

    def own_way(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        own = {"mm_encoder_outputs": {"image": vision.run_tower(PROBE_PICTURE)}, "position_ids": None}
        own[token_types_name(model.config)] = (kwargs["input_ids"] == image_token).long()
        grids = {name: x.to(device) for name, x in vision.processor(PROBE_PICTURE).tensors.items() if "grid" in name}
        return args, kwargs | own | grids

    def fault() -> str | None:
        found = scorer([episode], autocast=autocast).logprobs
        usual, scorer.tuned, scorer.packed = (scorer.tuned, scorer.packed), False, False
        try:
            with model.register_forward_pre_hook(own_way, with_kwargs=True), delta_rule(model):
                expected = scorer([replace(episode, prompt_media=())], autocast=autocast).logprobs
        finally:
            scorer.tuned, scorer.packed = usual
        return logprob_gap(found, expected, tolerance(model, autocast))

    return _caught(fault)


def own_logprobs(model: Any, backend: Backend, episodes: Sequence[Episode], **options: Any) -> Tensor:
    """Score by the model's own forward, without the kernels that it would take unasked and that are being checked."""
    with delta_rule(unwrap(model)):
        return TokenScorer(model, backend, tuned=False)(episodes, **options).logprobs


def keep_sound_paths(backend: Backend, paths: Sequence[str], fault: Fault, ranks: Ranks) -> str | None:
    """Turn off the fast paths that bring a fault, on all ranks alike. Give the fault that remains without any."""

    def agreed_fault() -> str | None:
        reports = ranks.gather((_caught(fault), backend.off))
        for _, off in reports:
            backend.off = off | backend.off
        return next(filter(None, (problem for problem, _ in reports)), None)

    if agreed_fault() is None:
        return None
    untried = "it was not tried"
    backend.off = dict.fromkeys(paths, untried) | backend.off
    if problem := agreed_fault():
        return problem
    for path in paths:
        if backend.off[path] == untried:
            del backend.off[path]
            if problem := agreed_fault():
                backend.turn_off(path, problem)
    return None


def tolerance(model: Any, autocast: torch.dtype | None) -> float:
    return rounding(autocast or next((weight.dtype for weight in model.parameters() if weight.itemsize == 2), None))


def rounding(half: torch.dtype | None) -> float:
    """Return how many nats rounding may explain. Under `set_float32_matmul_precision`, products in fp32 round too."""
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    products = {library.matmul.fp32_precision for library in libraries}
    return 0.5 if half or "bf16" in products else 0.05 if "tf32" in products else 2e-3


def logprob_gap(found: Tensor, expected: Tensor, most: float) -> str | None:
    gap = (found - expected).abs().where(expected.isfinite(), 0).max().item()
    return None if gap <= most else f"its log-probabilities were off by {gap:.2g} nats"


def probe_episodes(model: Any, longer_by: int = 0, others: Sequence[Any] = ()) -> list[Episode]:
    """Make two episodes of one prompt, which can be lengthened, and one of another. `others` can read them too."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    shared = 6 + max(0, min(longer_by, positions - 16))
    vocabulary = min(len(unwrap(each).get_output_embeddings().weight) for each in (model, *others))

    def tokens(first: int, count: int) -> tuple[int, ...]:
        return tuple((first + 7 * place) % vocabulary for place in range(count))

    prompts = [tokens(101, shared), tokens(101, shared), tokens(202, 3)]
    return [
        Episode(Sample(row, ""), row, "", prompt, (Step(0, action_ids=tokens(300 + row, 3)),))
        for row, prompt in enumerate(prompts)
    ]


def probe_batches(model: Any, longer_by: int = 0, others: Sequence[Any] = ()) -> list[list[Episode]]:
    """Return `probe_episodes`, and in a run with pictures also a short batch whose shared prompt has one."""
    batches = [probe_episodes(model, longer_by, others)]
    if (vision := vision_of(model)) and vision.in_use:
        *group, other = probe_episodes(model, 0, others)
        batches.append([*(_with_picture(episode, vision) for episode in group), other])
    return batches


def _with_picture(episode: Episode, vision: Vision) -> Episode:
    ids, (first, *rest) = vision.processor.ids(PROBE_PICTURE), episode.prompt_ids
    media = Media(1, len(ids), PROBE_PICTURE.digest, PROBE_PICTURE)
    return replace(episode, prompt_ids=(first, *ids, *rest), prompt_media=(media,))


def _caught(fault: Fault) -> str | None:
    try:
        return fault()
    except (LitRLError, torch.OutOfMemoryError):  # which a slower path would only hide
        raise
    except Exception as error:  # whatever a model or a driver does with what it doesn't expect
        return f"it raised {summarise(error)}"

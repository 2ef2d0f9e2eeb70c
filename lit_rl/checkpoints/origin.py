"""Which model a checkpoint belongs to: enough to refuse another, and to rebuild this one without the user's code."""

import os
from collections.abc import Iterable, Sequence
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lit_rl.errors import LitRLError, summarise
from lit_rl.models.lora import is_adapted, unwrap
from lit_rl.models.sharding import whole
from lit_rl.models.towers import with_towers
from lit_rl.models.vocabulary import kept_embeddings
from lit_rl.ranks import Ranks
from lit_rl.runs.checkpoints import UNFINISHED

VALUES_HASHED = 256
RANDOM_AT_FIRST = (".lora_A.", ".lora_embedding_B.")  # they have no effect while the other half is zero


def identify(model: Any) -> dict[str, Any]:
    """Describe a model that has not trained yet. If it is sharded, every rank must call, and only rank 0 has towers."""
    base = unwrap(with_towers(model))
    kept = kept_embeddings(model)
    name = base.config.name_or_path
    weights = {key: weight for key, weight in base.named_parameters() if not any(x in key for x in RANDOM_AT_FIRST)}
    frozen = [weight for weight in weights.values() if not weight.requires_grad]
    frozen_dtype = next((weight.dtype for weight in frozen if weight.is_floating_point()), None)
    adapter = model.active_peft_config if is_adapted(model) else None
    return {
        "name": str(Path(name).resolve()) if name and Path(name).exists() else name,
        "model_type": base.config.model_type,
        "lora": adapter and {"rank": getattr(adapter, "r", None), "alpha": getattr(adapter, "lora_alpha", None)},
        "frozen_dtype": frozen_dtype and str(frozen_dtype).removeprefix("torch."),
        "frozen_weights": _fingerprint(weight for weight in frozen if weight not in kept),
        "keeps_embeddings": bool(kept),
        "starting_weights": _fingerprint(weight for weight in weights.values() if weight.requires_grad),
    }


def difference(saved: dict[str, Any], found: dict[str, Any]) -> str | None:
    """Say why weights that were trained in one model would mean something else in another."""
    if saved["model_type"] != found["model_type"]:
        return f"it is a {saved['model_type']} model, not {found['model_type']}"
    if saved["lora"] != found["lora"]:
        return f"its LoRA settings are {saved['lora']}, not {found['lora']}"
    if saved["frozen_weights"] != found["frozen_weights"]:
        return "its frozen weights were different"
    return None


def hub_files(model: Any, tokenizer: PreTrainedTokenizerBase, spare_folders: Sequence[str]) -> dict[str, bytes]:
    """Return a Hugging Face folder's configs, tokenizer and chat template. Every rank must call it.

    transformers writes them only to a disk: that of TMPDIR, or else of the first spare folder that has room. Only the
    first rank gets them, as only its copy is saved.
    """
    ranks = Ranks.of_process()
    files, failures = {}, []
    for place in [None, *dict.fromkeys(map(os.path.abspath, spare_folders))] if ranks.rank == 0 else []:
        try:
            place = place or gettempdir()
            files = _write_and_read(model, tokenizer, Path(place))
            break
        except Exception as error:  # tokenizers reports a full disk as a bare Exception
            failures.append(f"{place or 'TMPDIR'} ({summarise(error)})")
    if failed := ranks.gather([] if files else failures)[0]:
        raise LitRLError(
            f"Can't save a checkpoint, as its config and tokenizer can't be written in {' or '.join(failed)}. Earlier "
            "checkpoints are untouched. Free some space or choose another folder, and resume."
        )
    return files


def _write_and_read(model: Any, tokenizer: PreTrainedTokenizerBase, place: Path) -> dict[str, bytes]:
    place.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", UNFINISHED, place) as name:  # the next save clears what a kill leaves
        folder = Path(name)
        base = unwrap(model)
        base.config.save_pretrained(folder)
        base.generation_config.to_json_file(folder / "generation_config.json")
        tokenizer.save_pretrained(folder)
        if is_adapted(model):
            model.active_peft_config.save_pretrained(name)
        paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _fingerprint(weights: Iterable[Tensor]) -> str | None:
    """Hash some values of each weight, whatever their names and order, and whether they are fp32 or bf16."""
    samples = []
    for weight in (weight for weight in weights if not weight.is_meta):
        values = whole(weight.detach()).flatten()[:: max(1, weight.numel() // VALUES_HASHED)]
        samples.append(values.to(torch.bfloat16).float().cpu().numpy().tobytes())
    return sha256(b"".join(sorted(samples))).hexdigest() if samples else None

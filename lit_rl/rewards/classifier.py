"""A Hugging Face sequence classifier as a reward. torch and transformers are imported when one is made."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import TYPE_CHECKING, Any, Literal

from lit_rl.errors import LitRLError, require
from lit_rl.rewards.classifier_input import ClassifierInput
from lit_rl.runs.store import model_folder
from lit_rl.types import Prompt

if TYPE_CHECKING:
    import torch


class Classifier:
    """Scores each completion with a sequence classifier or a reward model.

    Args:
        model: A hub id, a folder, or a model object, which is put in eval mode and moved to the device.
        tokenizer: A hub id, a folder or a tokenizer object. By default, the model's own.
        label: The class to reward, by name or index. A model with one output needs none.
        output: The class's probability (a sigmoid, if there is one output or the classes are independent) or its logit.
            By default, the logit of a model with one output, since a sigmoid would make all its high scores 1.
        include_prompt: Score the prompt and the completion together, or else the completion alone.
        chat_template: A Jinja template in place of the tokenizer's. Text prompts then become a user's turn too.
        dtype: The weights' type. By default, float32 on a CPU and the checkpoint's own elsewhere.
        batch_size: The most texts in one forward pass.
        max_tokens: Longer texts lose their start. By default, the most that the model takes.
        trust_remote_code: Allow the model's repository to run its own code.
    """

    def __init__(
        self,
        model: str | Any,
        tokenizer: str | Any | None = None,
        label: int | str | None = None,
        output: Literal["probability", "logit"] | None = None,
        include_prompt: bool = True,
        chat_template: str | None = None,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
        batch_size: int = 16,
        max_tokens: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        from transformers import AutoConfig, AutoTokenizer

        require(output in (None, "probability", "logit"), f'output must be "probability" or "logit", not {output!r}.')
        require(
            dtype is None or str(dtype).removeprefix("torch.") in ("float32", "bfloat16", "float16"),
            f'dtype must be "float32", "bfloat16" or "float16", not {dtype!r}.',
        )
        require(batch_size >= 1, f"The classifier's batch_size must be at least 1, not {batch_size}.")
        require(max_tokens is None or max_tokens >= 1, f"max_tokens must be at least 1, not {max_tokens}.")
        self._arguments = {"model": model, "tokenizer": tokenizer, "label": label, "max_tokens": max_tokens}
        self.include_prompt = include_prompt
        self.chat_template = chat_template
        self.dtype = dtype and str(dtype).removeprefix("torch.")
        self.batch_size = batch_size
        self.trust_remote_code = trust_remote_code

        self._model: Any = model if hasattr(model, "config") else None
        self._name = str(getattr(model, "name_or_path", model))
        config = self._read(AutoConfig, self._name) if self._model is None else self._model.config
        self._label = _label_index(label, config.id2label)
        self.output = output or ("logit" if config.num_labels == 1 else "probability")
        self._exclusive = config.num_labels > 1 and config.problem_type != "multi_label_classification"

        if callable(tokenizer):
            self._tokenizer = copy.deepcopy(tokenizer)
        else:
            require(tokenizer or self._name, "The classifier has no name to find a tokenizer by. Pass `tokenizer`.")
            self._tokenizer = self._read(AutoTokenizer, str(tokenizer or self._name), mistral_format=False)
        self._tokenizer.truncation_side = "left"
        append_eos = getattr(config, "append_eos", False)  # A `RewardModel`'s export says so.
        self._input = ClassifierInput(self._tokenizer, append_eos, chat_template, include_prompt)
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        limit = min(self._tokenizer.model_max_length, positions if positions > 0 else 2**31)
        require((max_tokens or 0) <= limit, f"The classifier takes at most {limit} tokens. Lower its max_tokens.")
        self.max_tokens = max_tokens or limit

        self._device: str | None = None
        self._offload = False
        self._pads_safely = False

    def setup(self, device: str | torch.device = "cpu", offload: bool = False) -> None:
        """Load the weights. With `offload`, they are on the device only during a call."""
        import torch

        if self._model is None:
            self._model = self._load_weights(on_cpu=torch.device(device).type == "cpu")
        if self.dtype and self._model.dtype != getattr(torch, self.dtype):
            self._model.to(getattr(torch, self.dtype))
        self._device = str(device)
        self._offload = offload
        self._model.eval().to(device)
        self._pads_safely = self._ignores_padding()
        if offload:
            self._model.to("cpu")

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[Prompt]) -> list[float]:
        if self._device is None:
            self.setup("cpu" if self._model is None else self._model.device)
        rows = [self._input(*texts, self.max_tokens) for texts in zip(prompts, completions, strict=True)]
        scores: dict[int, float] = {}
        self._model.eval().to(self._device)
        try:
            for batch in self._batches(rows):
                values = self._logits([rows[index] for index in batch])
                if self.output == "probability":
                    values = values.softmax(dim=-1) if self._exclusive else values.sigmoid()
                scores.update(zip(batch, values[:, self._label].tolist(), strict=True))
        finally:
            if self._offload:
                self._model.to("cpu")
        return [scores[index] for index in range(len(rows))]

    def _read(self, auto: Any, name: str, **options: Any) -> Any:
        try:
            return auto.from_pretrained(model_folder(name), trust_remote_code=self.trust_remote_code, **options)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise LitRLError(f"The classifier {name!r} can't be loaded. Check its hub id or folder. {cause}") from error

    def _load_weights(self, on_cpu: bool) -> Any:
        from transformers import AutoModelForSequenceClassification

        dtype = self.dtype or ("float32" if on_cpu else "auto")
        model, report = self._read(
            AutoModelForSequenceClassification, self._name, dtype=dtype, output_loading_info=True
        )
        require(
            not report["missing_keys"],
            f"{self._name!r} has no weights for {sorted(report['missing_keys'])[:3]}, so its scores would be random. "
            "Use a model that was trained for sequence classification.",
        )
        return model

    def _batches(self, rows: list[list[int]]) -> Iterator[list[int]]:
        """Yield the indices of rows of like length, or of equal length if the model can't be padded."""
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        for _, group in groupby(order, key=lambda index: self._pads_safely or len(rows[index])):
            run = list(group)
            yield from (run[start : start + self.batch_size] for start in range(0, len(run), self.batch_size))

    def _ignores_padding(self) -> bool:
        """Return whether padding leaves a score alone. It doesn't in models that pool or convolve without the mask."""
        import torch

        short = self._tokenizer("a b")["input_ids"][: self.max_tokens]
        long = self._tokenizer("a b c d e f g h " * 2, verbose=False)["input_ids"][-self.max_tokens :]
        tolerance = max(1e-4, 4 * torch.finfo(self._model.dtype).eps)
        return torch.allclose(self._logits([short])[0], self._logits([short, long])[0], tolerance, tolerance)

    def _logits(self, rows: list[list[int]]) -> torch.Tensor:
        import torch

        # A decoder reads its verdict at the last token that isn't its config's pad token. If it has none, it is lent
        # one that ends no row. Either way each row is read where it would be alone.
        config = self._model.config.get_text_config()
        device = self._model.device
        own_pad = getattr(config, "pad_token_id", None)
        last_tokens = {row[-1] for row in rows}
        pad = own_pad if own_pad is not None and own_pad >= 0 else next(i for i in count() if i not in last_tokens)

        width = max(map(len, rows))
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=device)
        config.pad_token_id = pad
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):  # the trainer's precision isn't ours
                return self._model(input_ids=ids, attention_mask=mask).logits.float()
        finally:
            config.pad_token_id = own_pad


def _label_index(label: int | str | None, labels: dict[int, str]) -> int:
    if label is None:
        require(len(labels) == 1, f"The classifier has the classes {list(labels.values())}. Set `label` to one.")
        return 0
    indices = [index for index, name in labels.items() if label in (index, name)]
    require(indices, f"The classifier has no class {label!r}. Set `label` to a name or an index of {labels}.")
    return indices[0]

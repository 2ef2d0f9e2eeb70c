"""A model's processor, which says what tokens stand for a picture and makes the tensors that the tower reads."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from lit_rl.errors import LitRLError, did_you_mean, import_extra, require, summarise
from lit_rl.runs.store import model_folder
from lit_rl.types import Media, ModelInput, Picture

if TYPE_CHECKING:
    from torch import Tensor

CACHE_BYTES = 2**29
MOST_SIZES = 4096
BY_TOKEN = "input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"
_lock = RLock()  # Agents' calls are tokenised on other threads.


@dataclass(frozen=True)
class Processed:
    """What transformers' processor gives for one picture: the tokens that stand for it, and the tower's inputs."""

    ids: tuple[int, ...]
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class _Expansion:
    """A picture's tokens, and any plain text around them, which is tokenised together with its neighbours."""

    before: str
    ids: tuple[int, ...]
    after: str


class Processor:
    """Processes pictures one by one, and keeps the latest results. Nothing loads until the first picture.

    Args:
        source: A hub id or a folder, the files of such a folder by name, or a transformers processor.
        settings: Take the place of the saved ones, such as `max_pixels`.
        loading: Further arguments of `from_pretrained`, such as `revision`.
    """

    def __init__(self, source: Any, settings: Mapping[str, Any] | None = None, **loading: Any) -> None:
        self.source = str(source) if isinstance(source, Path) else source
        self.settings = dict(settings or {})
        self._loading = loading
        self._latest: OrderedDict[int, Processed] = OrderedDict()
        self._by_picture: WeakKeyDictionary[Picture, _Expansion] = WeakKeyDictionary()
        self._by_size: dict[tuple[int, int], _Expansion] = {}
        require(
            isinstance(self.source, str | dict) or not self.settings,
            "processor_kwargs apply as a processor loads, and this one is loaded already. Pass them to its "
            "from_pretrained, or give its name.",
        )

    @cached_property
    def hf(self) -> Any:
        """transformers' own processor."""
        import_extra("PIL.Image", "images")
        if isinstance(self.source, dict):
            with TemporaryDirectory() as folder:
                for name, data in self.source.items():
                    (Path(folder) / Path(name).name).write_bytes(data)
                return self._load(folder)
        return self._load(self.source) if isinstance(self.source, str) else self.source

    def __call__(self, picture: Picture) -> Processed:
        """Process a picture. Callers share the tensors, and must not change them."""
        with _lock:
            if picture.digest not in self._latest:
                self._latest[picture.digest] = self._process(picture)
                held = sum(map(_bytes_of, self._latest.values()))
                while held > CACHE_BYTES and len(self._latest) > 1:
                    held -= _bytes_of(self._latest.popitem(last=False)[1])
            self._latest.move_to_end(picture.digest)
            return self._latest[picture.digest]

    def ids(self, picture: Picture) -> tuple[int, ...]:
        """Return the tokens of a picture's `Media`."""
        return self._expansion(picture).ids

    def most_tokens(self, picture: Picture) -> int:
        """Return a bound on a picture's tokens, from its header alone if the processor can count that way."""
        width, height = picture.size
        try:
            count = self.hf._get_num_multimodal_tokens(image_sizes=[[height, width]]).num_image_tokens[0]
        except Exception:  # Processing it then gives the count, or says what is wrong.
            count = len(self(picture).ids)
        return int(1.5 * count) + 16  # Most leave the markers out, and each small tile has its own.

    def expand(self, text: str, pictures: Sequence[Picture], encode: Callable[[str], list[int]]) -> ModelInput:
        """Encode a rendered chat, with each picture's tokens in place of the placeholder that the template wrote."""
        placeholder = self.hf.image_token
        first, *pieces = text.split(placeholder)
        require(
            len(pieces) == len(pictures),
            f"The chat template writes {placeholder} {len(pieces)} times for {len(pictures)} pictures, so the policy "
            "would not see them all. Give them in a user's message, or use a template that shows them.",
        )
        expansions = list(map(self._expansion, pictures))
        pieces = [each.before + placeholder + each.after + rest for each, rest in zip(expansions, pieces, strict=True)]
        mark = self.hf.tokenizer.convert_tokens_to_ids(placeholder)
        require(encode(placeholder) == [mark], f"The tokenizer and the processor differ on {placeholder}. Use a pair.")
        ids: list[int] = []
        media: list[Media] = []
        for token in encode(first + "".join(pieces)):
            if token == mark:
                picture, own = pictures[len(media)], expansions[len(media)].ids
                media.append(Media(len(ids), len(own), picture.digest, picture))
                ids += own
            else:
                ids.append(token)
        return ModelInput(tuple(ids), tuple(media))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.source, self.settings, self._loading

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Processor.__init__(self, *state[:2], **state[2])

    def _expansion(self, picture: Picture) -> _Expansion:
        """A picture's tokens depend on its size alone. It is decoded all the same, so that a broken one shows now."""
        with _lock:
            if picture not in self._by_picture:
                if len(self._by_size) >= MOST_SIZES:
                    self._by_size.clear()
                if (size := picture.open().size) not in self._by_size:
                    self._by_size[size] = self._parted(self(picture).ids)
                self._by_picture[picture] = self._by_size[size]
            return self._by_picture[picture]

    def _parted(self, ids: tuple[int, ...]) -> _Expansion:
        """Gemma 3 writes blank lines around a picture, and they merge with the template's own."""
        tokenizer = self.hf.tokenizer
        markers = {token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
        places = [place for place, token in enumerate(ids) if token in markers]
        start, end = places[0], places[-1] + 1
        return _Expansion(tokenizer.decode(ids[:start]), ids[start:end], tokenizer.decode(ids[end:]))

    def _process(self, picture: Picture) -> Processed:
        import torch  # Workers that only read messages should not wait for it.

        hf, image = self.hf, picture.open()
        try:
            with torch.device("cpu"), torch.autocast("cpu", enabled=False):
                output = hf(images=[image], text=[hf.image_token], add_special_tokens=False, return_tensors="pt")
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            cause = f"The processor refuses a picture of {image.width:,} × {image.height:,} pixels"
            raise LitRLError(f"{cause} ({summarise(error)}). Crop or pad it.") from error
        tensors = {name: value for name, value in output.items() if name not in BY_TOKEN}
        return Processed(tuple(output["input_ids"][0].tolist()), tensors)

    def _load(self, name: str) -> Any:
        from transformers import AutoProcessor

        folder = model_folder(name, weights=False)
        try:
            hf = AutoProcessor.from_pretrained(folder, **{"trust_remote_code": False} | self._loading, **self.settings)
        except (ImportError, OSError, ValueError, TypeError) as error:
            cure = "Install what it needs." if isinstance(error, ImportError) else "Give one as `processor`."
            raise LitRLError(f"Can't load the processor of '{name}' ({summarise(error)}). {cure}") from error
        require(
            hasattr(hf, "image_processor") and isinstance(getattr(hf, "image_token", None), str),
            f"'{name}' has no processor that puts pictures among the tokens. Give one as `processor`.",
        )
        known = {*vars(hf), *vars(hf.image_processor), *hf.image_processor.valid_kwargs.__annotations__}
        fixed = getattr(hf, "images_kwargs", {})  # These win over saved settings, here and in any engine.
        for key, value in self.settings.items():
            require(key in known, f"The processor has no setting {key!r}.{did_you_mean(key, known)}")
            require(fixed.get(key, value) == value, f"This processor ignores a saved {key!r}. Remove that setting.")
        return hf


def _bytes_of(processed: Processed) -> int:
    return 4096 + sum(getattr(tensor, "nbytes", 0) for tensor in processed.tensors.values())

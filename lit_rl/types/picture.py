"""A picture, kept as its file's bytes and decoded on demand. Pillow is imported only then."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from importlib import import_module
from io import BytesIO
from typing import TYPE_CHECKING, Any, final
from weakref import WeakValueDictionary

from lit_rl.errors import LitRLError, import_extra, require, summarise

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 150_000_000
MAX_BYTES = 2**28
_alive: WeakValueDictionary[int, Picture] = WeakValueDictionary()


@final
class Picture:
    """An image file's bytes, in HEIC or any format of Pillow's but EPS, of at most 256 MiB and 150 million pixels.

    Equal bytes give the same object, so a picture that many episodes hold is stored and pickled once.

    Attributes:
        data: The file's bytes.
        digest: A hash of them, from 0 to 2⁶³ - 1.
    """

    data: bytes
    digest: int

    def __new__(cls, data: bytes) -> Picture:
        require(len(data) <= MAX_BYTES, f"A picture's file is over the limit of {MAX_BYTES >> 20} MiB. Shrink it.")
        picture = super().__new__(cls)
        vars(picture).update(data=bytes(data), digest=int.from_bytes(sha256(data).digest()[:8]) >> 1)
        return _alive.setdefault(picture.digest, picture)

    @classmethod
    def from_image(cls, image: Image) -> Picture:
        """Keep a PIL image without loss. One that has been opened and not yet decoded is kept as its file."""
        _require_few_pixels(image)
        if getattr(image, "tile", None) and not image.tell():
            source = getattr(image, "fp", None)
            if not source or source.closed:
                raise LitRLError("A PIL image's file was closed before its pixels were read. Call its load() first.")
            source.seek(0)
            return cls(source.read(MAX_BYTES + 1))
        file = BytesIO()
        _as_seen(image).save(file, "PNG", compress_level=1)
        return cls(file.getvalue())

    def open(self) -> Image:
        """Return a new RGB image as a viewer shows it: upright, in sRGB, on white, and the first frame of several."""
        with self._header() as image:
            return _as_seen(image)

    def encoded(self, longest: int | None = None) -> bytes:
        """Return what `open` gives as a file: an exact PNG, or a JPEG of at most `longest` pixels a side."""
        image, file = self.open(), BytesIO()
        if longest:
            image.thumbnail((longest, longest))
            image.save(file, "JPEG", quality=90, subsampling=0)
        else:
            image.save(file, "PNG", compress_level=1)
        return file.getvalue()

    def as_url(self, longest: int | None = None) -> str:
        """Return what `encoded` gives as a data URL."""
        return f"data:image/{'jpeg' if longest else 'png'};base64,{b64encode(self.encoded(longest)).decode()}"

    @property
    def size(self) -> tuple[int, int]:
        """The upright width and height, from the file's header."""
        with self._header() as image:
            # A PNG would be decoded in search of a late tag, and Pillow turns a TIFF itself.
            tagged = "exif" in image.info or "xmp" in image.info or "Raw profile type exif" in image.info
            with suppress(Exception):  # as in `_as_seen`
                if tagged and image.format != "TIFF" and image.getexif().get(0x0112) in (5, 6, 7, 8):
                    return image.size[::-1]
            return image.size

    def check(self) -> None:
        """Raise for the faults that show without decoding: a wrong format, too many pixels, a PNG or JPEG cut off."""
        with self._header() as image:
            if image.format in ("JPEG", "MPO") and not self.data.endswith(b"\xff\xd9"):  # Or a phone appended a video.
                image.draft(None, (1, 1))
                image.load()
            else:
                image.verify()

    @contextmanager
    def _header(self) -> Iterator[Image]:
        pillow = import_extra("PIL.Image", "images")
        try:
            with pillow.open(BytesIO(self.data), formats=_formats()) as image:
                _require_few_pixels(image)
                yield image
        except pillow.UnidentifiedImageError:
            raise LitRLError("A picture is in no format that Pillow reads. Save it as PNG or JPEG.") from None
        except pillow.DecompressionBombError:
            raise LitRLError(f"A picture has more than the limit of {MAX_PIXELS:,} pixels. Shrink it.") from None
        except LitRLError:
            raise
        except Exception as error:  # Each of Pillow's decoders has its own errors.
            raise LitRLError(f"A picture's file is broken ({summarise(error)}). Replace it.") from error

    def __reduce__(self) -> tuple[type[Picture], tuple[bytes]]:
        return Picture, (self.data,)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A picture can't be changed.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and other.digest == self.digest

    def __hash__(self) -> int:
        return self.digest

    def __repr__(self) -> str:
        return f"<Picture {self.digest:016x}>"


def pictures_in(prompt: str | list[dict[str, Any]] | None) -> list[Picture]:
    """Return the pictures of normalised messages, in order."""
    pictures = []
    for message in prompt if isinstance(prompt, list) else ():
        if isinstance(parts := message.get("content"), list):
            pictures += [x["image"] for x in parts if isinstance(x, dict) and isinstance(x.get("image"), Picture)]
    return pictures


@cache
def _formats() -> list[str]:
    from PIL import Image as pillow

    pillow.init()
    with suppress(ImportError):  # Pillow may have come without the extra.
        import_module("pillow_heif").register_heif_opener()
    return [name for name in pillow.ID if name != "EPS"]  # That is a program, which Ghostscript would run.


def _require_few_pixels(image: Image) -> None:
    width, height = image.size
    require(
        0 < width * height <= MAX_PIXELS,
        f"A picture has {width:,} × {height:,} pixels, and the limits are 1 and {MAX_PIXELS:,}. Resize it.",
    )


def _as_seen(image: Image) -> Image:
    from PIL import Image as pillow
    from PIL import ImageCms, ImageOps

    image = image.copy()
    with suppress(Exception):  # Pillow can't write back a camera's malformed tags, but turns the picture first.
        ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    # Pillow would clip 16 bits to 8, and not scale them. An array of integers may well hold only 8.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.getextrema()[1] > 255):  # type: ignore[operator]
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    elif image.mode == "F" and image.getextrema()[1] <= 1:  # type: ignore[operator]
        image = image.point(lambda value: value * 255 + 0.5)
    alpha = None
    grey = pillow.getmodebase(image.mode) == "L"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    colours = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # Viewers also ignore a profile that is broken or doesn't fit.
            source = image if image.mode == "CMYK" else colours.convert("L") if grey else colours
            srgb = ImageCms.createProfile("sRGB")
            colours = ImageCms.profileToProfile(source, BytesIO(profile), srgb, outputMode="RGB") or colours
    seen = pillow.new("RGB", image.size, "white")
    seen.paste(colours, mask=alpha)
    return seen

"""Pictures as cameras and programs save them are seen as a person sees them."""

import pickle
import struct
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageCms

from lit_rl import LitRLError, Picture

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
UPRIGHT = np.array([[RED, GREEN, BLUE], [WHITE, BLUE, RED]], np.uint8).repeat(16, 0).repeat(16, 1)
SCENE = Image.fromarray(UPRIGHT)
# How a camera stores the scene under each of EXIF's orientations.
STORED = {
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def saved(image, kind, **options):
    image.save(file := BytesIO(), kind, **options)
    return Picture(file.getvalue())


def check(picture, expected, tolerance=0):
    """Compare the middle of each patch, which a lossy format keeps best. A PIL image of the file must agree."""
    loaded = Image.open(BytesIO(picture.data))
    loaded.load()
    for each in (picture, Picture.from_image(loaded)):
        seen = each.open()
        assert (seen.mode, seen.size, each.size) == ("RGB", SCENE.size, SCENE.size)
        assert np.abs(np.asarray(seen, int) - expected)[8::16, 8::16].max() <= tolerance


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_picture_is_turned_upright(kind):
    for orientation, pixels in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        check(saved(Image.fromarray(pixels), kind, exif=exif), UPRIGHT, 12)


def test_a_phones_heic_is_turned_upright_once():
    heif = pytest.importorskip("pillow_heif")
    for orientation, pixels in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        heif.from_bytes("RGB", pixels.shape[1::-1], pixels.tobytes()).save(file := BytesIO(), exif=exif.tobytes())
        (picture := Picture(file.getvalue())).check()
        check(picture, UPRIGHT, 12)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_malformed_tags_spoil_nothing(kind):
    sideways, resolution_as_text = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (sideways, resolution_as_text))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    check(saved(Image.fromarray(STORED[6]), kind, exif=exif), UPRIGHT, 12)
    check(saved(SCENE, kind, exif=b"Exif\0\0not even a header"), UPRIGHT, 12)


@pytest.mark.parametrize(
    ("mode", "kind"), [("P", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGB", "BMP"), ("RGB", "PPM")]
)
def test_colours_survive_each_mode(mode, kind):
    check(saved(SCENE.convert(mode), kind), UPRIGHT, 3 * (kind == "JPEG"))


def test_what_is_transparent_lies_on_white():
    hidden = np.where((UPRIGHT == BLUE).all(-1, keepdims=True), WHITE, UPRIGHT)
    alpha = np.where((UPRIGHT == BLUE).all(-1), 0, 255).astype(np.uint8)
    rgba = Image.fromarray(np.dstack([UPRIGHT, alpha]))
    palette = SCENE.convert("P")
    check(saved(rgba, "PNG"), hidden)
    check(saved(rgba, "WEBP", lossless=True), hidden)
    check(saved(SCENE, "PNG", transparency=BLUE), hidden)
    check(saved(palette, "GIF", transparency=palette.getpixel((40, 0))), hidden)
    check(saved(Image.new("LA", SCENE.size, (0, 51)), "PNG"), 204)


def test_grey_of_any_depth_keeps_its_shades():
    grey = np.arange(0, 252, 42, np.uint8).reshape(2, 3).repeat(16, 0).repeat(16, 1)
    deep = grey.astype(np.uint16) * 257
    files = [
        (grey, "PNG"),
        (deep, "PNG"),
        (deep, "PPM"),
        (deep.astype(">u2"), "TIFF"),
        (grey.astype(np.int32), "TIFF"),
        (grey / np.float32(255), "TIFF"),
    ]
    for pixels, kind in files:
        check(saved(Image.fromarray(pixels), kind), grey[..., None])
    check(saved(Image.fromarray(grey > 100), "PNG"), 255 * (grey > 100)[..., None])


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red, blue = (srgb.index(tag, 128, 132 + 12 * struct.unpack(">I", srgb[128:132])[0]) for tag in (b"rXYZ", b"bXYZ"))
    swapped = bytearray(srgb)  # In this space, the first channel is blue.
    swapped[red], swapped[blue] = srgb[blue], srgb[red]
    check(saved(Image.fromarray(UPRIGHT[..., ::-1]), "PNG", icc_profile=bytes(swapped)), UPRIGHT, 1)
    check(saved(SCENE, "PNG", icc_profile=b"broken"), UPRIGHT)
    check(saved(SCENE.convert("CMYK"), "TIFF", icc_profile=srgb), UPRIGHT)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO"])
def test_an_animation_shows_its_first_frame(kind):
    later = [Image.new("RGB", SCENE.size)]
    check(saved(SCENE, kind, save_all=True, append_images=later, lossless=True), UPRIGHT, 3 * (kind == "MPO"))


def test_an_image_whose_file_was_closed_too_soon_is_refused(tmp_path):
    SCENE.save(path := tmp_path / "scene.png")
    with Image.open(path) as by_name, path.open("rb") as file:
        by_file = Image.open(file)
    for image in (by_name, by_file):
        with pytest.raises(LitRLError, match="closed before its pixels were read"):
            Picture.from_image(image)


def test_an_opened_image_is_kept_as_its_file_and_equal_pictures_travel_once():
    picture = saved(Image.effect_noise((200, 200), 64), "JPEG")
    assert Picture.from_image(Image.open(BytesIO(picture.data))) is picture
    copies = [Picture(bytes(bytearray(picture.data))) for _ in range(8)]
    assert len(pickle.dumps(copies)) < len(picture.data) + 200
    assert pickle.loads(pickle.dumps(copies)) == copies

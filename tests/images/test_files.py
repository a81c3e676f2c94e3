"""Image files as people save them, and those that are refused."""

import base64
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from jaxspec import InputError
from jaxspec.text.images import MAX_BYTES, open_image
from tests.support.vision import picture, url_of

IMAGE = picture(64, 48)
GREY = IMAGE.convert("L")


def turned():
    (exif := PIL.Image.Exif())[0x0112] = 6
    return url_of(IMAGE.transpose(PIL.Image.Transpose.ROTATE_90), exif=exif)


def clear_background():
    """What is white in the picture is black and transparent in the file."""
    pixels = np.array(IMAGE.convert("RGBA"))
    pixels[(pixels == 255).all(axis=2)] = 0
    return PIL.Image.fromarray(pixels)


@pytest.mark.parametrize(
    ("saved", "shown"),
    [
        (turned, IMAGE),
        (clear_background, IMAGE),
        (lambda: url_of(clear_background(), "WEBP", lossless=True), IMAGE),
        (lambda: url_of(clear_background(), "GIF"), IMAGE),
        (lambda: url_of(IMAGE.quantize(256)), IMAGE),
        (lambda: url_of(IMAGE.convert("CMYK"), "JPEG", quality=100), IMAGE),
        (lambda: url_of(GREY.convert("LA")), GREY),
        (lambda: url_of(PIL.Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY),
        (lambda: url_of(PIL.Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY),
    ],
)
def test_a_file_comes_out_as_it_is_shown(saved, shown):
    image = open_image(saved(), reads_files=False)
    assert image.size == (64, 48) and np.abs(np.int16(image.pixels()) - np.int16(shown.convert("RGB"))).mean() < 1.5


def png_of_size(width, height):
    data, header = (
        base64.b64decode(url_of(IMAGE).partition(",")[2]),
        b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0),
    )
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda: png_of_size(64, 48)[:200], "damaged"),
        (lambda: b"%!PS-Adobe-3.0 EPSF-3.0\n", "none of PNG"),
        (lambda: png_of_size(9000, 9000), "million pixels"),
        (lambda: png_of_size(90_000, 90_000), "million pixels"),
        (lambda: png_of_size(3000, 2), "200 times"),
        (lambda: bytes(MAX_BYTES + 1), "20 MiB"),
        (lambda: "data:image/png;base64,a", "base64"),
        (lambda: "https://example.com/cat.png", "No image is fetched"),
        (lambda: __file__, "No image is fetched"),
    ],
)
def test_refusals(source, cause):
    with pytest.raises(InputError, match=cause):
        open_image(source(), reads_files=False)

"""The images in a chat: found in its messages, checked, and opened as a viewer shows them."""

import base64
import contextlib
import dataclasses
import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxspec.errors import InputError
from jaxspec.files import open_binary
from jaxspec.text.messages import bad_prompt, part_text

MAX_BYTES, MAX_PIXELS, MAX_RATIO, MAX_IMAGES = 20 * 2**20, 64_000_000, 200, 256
# Pillow would hand some others, such as EPS, to another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MARK = "\ufdd1"  # A noncharacter. In a message's text, an image's digest stands between two.
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_known_sizes: dict[str, tuple[int, int]] = {}  # Of the files that have been decoded whole. Each turn sends them again.


@dataclasses.dataclass(frozen=True)
class Image:
    digest: str
    size: tuple[int, int]
    source: Any  # A file's bytes, or pixels.

    def pixels(self) -> Any:
        return _decoded(self.source) if isinstance(self.source, bytes) else self.source


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def has_images(messages: Any) -> bool:
    contents = (
        (each.get("content") for each in messages if isinstance(each, Mapping))
        if isinstance(messages, list | tuple)
        else ()
    )
    return any(isinstance(parts, list) and any(map(is_image, parts)) for parts in contents)


def image_part(source: Any) -> dict[str, Any]:
    return {"type": "image", "image": source}


def data_url(path: str | os.PathLike[str]) -> str:
    """A file's contents, checked, in a form that outlasts the file."""
    with InputError.about(str(path)):
        image = open_image(path, reads_files=True)
    return f"data:image/*;base64,{base64.b64encode(image.source).decode()}"


def marked(messages: Sequence[Any], reads_files: bool, trims: bool = False) -> tuple[list[Any], dict[str, Image]]:
    """The messages with a mark in the text for each image, and the images by digest."""
    images, chat = {}, []
    for number, message in enumerate(messages, 1):
        if has_images([message]):
            text, is_after_text = "", False
            for part in message["content"]:
                if not is_image(part):
                    text += "\n" * is_after_text + part_text(part, number).strip(None if trims else "")
                else:
                    source = part.get("image_url") or part.get("image") or part.get("path") or part.get("url")
                    with InputError.about(f"Message {number}"):
                        image = open_image(source.get("url") if isinstance(source, Mapping) else source, reads_files)
                    images[image.digest], text = image, text + MARK + image.digest + MARK
                    if len(images) > MAX_IMAGES:
                        raise bad_prompt(f"The chat has more than the limit of {MAX_IMAGES} images. Send fewer.")
                is_after_text = not is_image(part)
            message = {**message, "content": text}
        chat.append(message)
    return chat, images


def open_image(source: Any, reads_files: bool) -> Image:
    if hasattr(source, "getexif"):
        with _refusing():
            pixels = _as_shown(source)
        return Image(hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).hexdigest(), pixels.size, pixels)
    data = _file_bytes(source, reads_files)
    if len(data) > MAX_BYTES:
        raise bad_prompt(f"The image is larger than the limit of {MAX_BYTES >> 20} MiB. Shrink it.")
    if not (size := _known_sizes.get(digest := hashlib.sha256(data).hexdigest())):
        if len(_known_sizes) > 16 * MAX_IMAGES:
            _known_sizes.clear()
        size = _known_sizes[digest] = _decoded(data).size
    return Image(digest, size, data)


def _file_bytes(source: Any, reads_files: bool) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, str) and (start := _DATA_URL.match(source)):
        try:
            return base64.b64decode(source[start.end() :])
        except ValueError:
            raise bad_prompt("The image's data is not valid base64. Encode the whole file again.") from None
    if not reads_files or not isinstance(source, str | os.PathLike) or re.match(r"\w+://|data:", os.fspath(source)):
        ways = "a file's path, a Pillow image or a data: address" if reads_files else "a data: address"
        raise bad_prompt(f"No image is fetched. Give it as {ways}, such as data:image/png;base64,...")
    with open_binary(Path(source).expanduser()) as file:
        return file.read(MAX_BYTES + 1)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        import PIL.Image
    except ImportError:
        raise bad_prompt("Images need Pillow. In jaxspec's folder, run: pip install '.[images]'") from None
    try:
        with warnings.catch_warnings(action="ignore"):  # Of odd metadata, and of sizes that are refused here.
            yield
    except InputError:
        raise
    except PIL.Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except PIL.UnidentifiedImageError:
        raise bad_prompt(f"The image is damaged, or none of {', '.join(FORMATS)}. Save it as one of those.") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise bad_prompt(f"The image is damaged ({error!s:.100}). Save it again.") from None


def _too_many_pixels() -> InputError:
    return bad_prompt(f"The image has more than the limit of {MAX_PIXELS // 10**6} million pixels. Shrink it.")


def _decoded(data: bytes) -> Any:
    with _refusing():
        import PIL.Image

        PIL.Image.init()
        return _as_shown(PIL.Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in PIL.Image.OPEN]))


def _as_shown(image: Any) -> Any:
    """Upright, in sRGB, and on white."""
    import numpy as np
    import PIL.Image
    from PIL import ImageCms, ImageOps

    if image.width * image.height > MAX_PIXELS:
        raise _too_many_pixels()
    if not 0 < max(image.size) <= MAX_RATIO * min(image.size):
        raise bad_prompt(f"One side of the image is over {MAX_RATIO} times the other. Crop it.")
    profile, image = image.info.get("icc_profile"), ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode.startswith("I") else 1 if values.max() <= 1 else 255
        shown = np.where(values == image.info.get("transparency"), 255, values * (255 / white))
        image = PIL.Image.fromarray(shown.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # Viewers, too, ignore a profile that does not suit.
            return ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
    return image.convert("RGB")

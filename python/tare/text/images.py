"""Images as data URLs, and their pixels as a viewer shows them. No URL is ever fetched."""

import base64
import binascii
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from tare.errors import TareError, first_line
from tare.text.conversation.messages import FieldError, ImageSource

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 64 << 20
#: Of all of a conversation's images: as they are stored, and at the sizes that the model takes.
MAX_STORED_PIXELS = 256 << 20
MAX_RESIZED_PIXELS = 64 << 20

# Some of Pillow's other formats run programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class Pixels(NamedTuple):
    """As tare::Image."""

    width: int
    height: int
    rgb: bytes


class ImagePrompt(list[int]):
    """Token ids, with the pixels that the image tokens among them stand for."""

    def __init__(self, tokens: Iterable[int], images: Sequence[Pixels]) -> None:
        super().__init__(tokens)
        self.images = images


def images_of(prompt: Sequence[int]) -> Sequence[Pixels]:
    return prompt.images if isinstance(prompt, ImagePrompt) else ()


def without_images(prompt: Sequence[int], what: str) -> Sequence[int]:
    """For whatever knows only token ids."""
    if images_of(prompt):
        raise TareError(f"{what} cannot hold images")
    return prompt


def image_part(path: str | os.PathLike[str]) -> dict[str, object]:
    """A file as a part of a message's content, in OpenAI's form."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise TareError(f"{path}: {error.strerror}") from error
    kind = _open(data, f"{path}:").get_format_mimetype()  # type: ignore[attr-defined]
    url = f"data:{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def decode_all(sources: Sequence[ImageSource]) -> Iterator["Image"]:
    """Upright, in RGB, and on white. Every limit on files is checked before any is decoded."""
    opened = [_open(_bytes_of(source), source.path) for source in sources]
    if (total := sum(image.width * image.height for image in opened)) > MAX_STORED_PIXELS:
        raise FieldError(
            f"messages have images of {total:,} pixels; the limit is {MAX_STORED_PIXELS:,}"
        )
    for source in sources:
        with _reading(source.path):
            shown = _as_shown(opened.pop(0))
        yield shown


def _bytes_of(source: ImageSource) -> bytes:
    if not (head := _DATA_URL.match(source.url)):
        raise FieldError(
            f"{source.path} must be a data URL in base64: no address or file is opened"
        )
    if (len(source.url) - head.end()) // 4 * 3 > MAX_IMAGE_BYTES + 2:
        raise _too_many_bytes(source.path)
    try:
        return base64.b64decode("".join(source.url[head.end() :].split()), validate=True)
    except (binascii.Error, ValueError):
        raise FieldError(f"{source.path} is not valid base64") from None


def _too_many_bytes(path: str) -> FieldError:
    return FieldError(f"{path} is an image of over {MAX_IMAGE_BYTES >> 20} MiB")


def _open(data: bytes, path: str) -> "Image":
    """Reads only the header."""
    import PIL.Image

    if len(data) > MAX_IMAGE_BYTES:
        raise _too_many_bytes(path)
    with _reading(path):
        image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise PIL.Image.DecompressionBombError
    return image


@contextmanager
def _reading(path: str) -> Iterator[None]:
    import PIL.Image

    try:
        yield
    except MemoryError:
        raise
    except PIL.UnidentifiedImageError:
        raise FieldError(f"{path} is not an image in PNG, JPEG, WebP, GIF or BMP") from None
    except PIL.Image.DecompressionBombError:
        raise FieldError(f"{path} is an image of over {MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise FieldError(f"{path} is a damaged image: {first_line(error)}") from error


def _as_shown(image: "Image") -> "Image":
    import numpy as np
    import PIL.Image
    from PIL import ImageCms, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, and not scale them.
        levels = np.asarray(image)
        grey = np.where(levels == image.info.get("transparency", -1), 255, levels >> 8)
        image = PIL.Image.fromarray(grey.astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # A viewer passes over a broken profile too.
            screen = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
                or image
            )
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    paper = PIL.Image.new("RGB", image.size, "white")
    paper.paste(image, mask=image)
    return paper

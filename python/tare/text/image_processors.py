"""How each family sizes an image, and spells it in a prompt, as transformers' processors do.

The engine rescales and normalises the pixels, and cuts them into patches.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tare.core.files import read_json
from tare.errors import ContextError, TareError
from tare.text.conversation.messages import FieldError, ImageSource
from tare.text.images import MAX_RESIZED_PIXELS, Pixels, decode_all
from tare.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3  # Pillow's numbers, which configurations use.


class ImageInput(NamedTuple):
    """As in tare::EngineInfo."""

    token: int
    cell: int
    side: int


class Processor(ABC):
    """Any thread may use it."""

    _RESAMPLE: int

    def __init__(self, folder: Path, tokenizer: Tokenizer, takes: ImageInput) -> None:
        self._folder, self._tokenizer, self._takes = folder, tokenizer, takes
        self._config = read_json(folder / "config.json")
        self._settings = read_json(folder / "processor_config.json").get(
            "image_processor"
        ) or read_json(folder / "preprocessor_config.json")

    def expand(
        self, text: str, sources: Sequence[ImageSource], limit: int | None
    ) -> tuple[str, list[Pixels]]:
        """Spells out each image where a template has put it. `limit` is in tokens."""
        first, *rest = text.split(self._placeholder)
        if len(rest) != len(sources):
            raise TareError(f"chat template: it shows {len(rest)} of {len(sources)} images")
        pieces, pixels = [first], list[Pixels]()
        for source, image, after in zip(sources, decode_all(sources), rest, strict=True):
            tiles, spelling = self._cut(image, source.path)
            pieces += [spelling, after]
            pixels += [Pixels(*tile.size, tile.tobytes()) for tile in tiles]
            if limit is not None and sum(map(self._tokens_in, pixels)) > limit:
                raise ContextError(
                    f"the maximum context length is {limit} tokens, and the images have more"
                )
            if sum(each.width * each.height for each in pixels) > MAX_RESIZED_PIXELS:
                raise FieldError(
                    f"messages have images of over {MAX_RESIZED_PIXELS:,} pixels, once resized"
                )
        return "".join(pieces), pixels

    @property
    def _placeholder(self) -> str:
        """What a template writes for an image."""
        return self._spelled(self._takes.token)

    @abstractmethod
    def _cut(self, image: "Image", path: str) -> tuple[list["Image"], str]:
        """What the tower reads, and the text that has their tokens."""

    def _tokens_in(self, tile: "Image | Pixels") -> int:
        return (tile.width // self._takes.cell) * (tile.height // self._takes.cell)

    def _run_of(self, tile: "Image") -> str:
        return self._spelled(self._takes.token) * self._tokens_in(tile)

    def _resize(self, image: "Image", width: int, height: int) -> "Image":
        if width * height > MAX_RESIZED_PIXELS:
            raise TareError(f"an image would be resized to {width:,} x {height:,} pixels")
        return image.resize((width, height), self._number("resample", self._RESAMPLE, range(6)))

    def _is_on(self, name: str) -> bool:
        return self._settings.get(name) is not False

    def _number(self, path: str, default: int, allowed: range = range(1, 1 << 31)) -> int:
        value: Any = self._settings
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and not (isinstance(value, int) and value in allowed):
            raise TareError(f"{self._folder}: the image processor's {path} cannot be {value!r}")
        return default if value is None else value

    def _special(self, name: str, default: int) -> str:
        """A token whose id config.json has under either of two keys."""
        ids = [self._config.get(f"{name}_token_{suffix}") for suffix in ("id", "index")]
        return self._spelled(next((id for id in ids if isinstance(id, int)), default))

    def _spelled(self, token: int) -> str:
        if token not in self._tokenizer.added_tokens:
            raise TareError(f"{self._folder}: the tokenizer lacks token {token}, which images need")
        return self._tokenizer.added_tokens[token]


class _SmolVlm(Processor):
    """Square tiles, row by row, and then the whole image as one more."""

    _RESAMPLE, _LONGEST, _BORDER = _LANCZOS, 4096, "<fake_token_around_image>"

    def _cut(self, image: "Image", path: str) -> tuple[list["Image"], str]:
        side = self._takes.side

        def rescaled(longer: int, multiple: int, least: int) -> "Image":
            """The shorter side keeps the proportions, and is rounded up to a multiple."""
            aspect, is_wide = image.width / image.height, image.width >= image.height
            shorter = int(longer / aspect if is_wide else longer * aspect)
            shorter = math.ceil(shorter / multiple) * multiple or least
            return self._resize(image, *((longer, shorter) if is_wide else (shorter, longer)))

        if self._is_on("do_resize"):
            image = rescaled(min(self._number("size.longest_edge", 4 * 364), self._LONGEST), 2, 1)
        tiles, text = [], ""
        if self._is_on("do_image_splitting"):
            image = rescaled(math.ceil(max(image.size) / side) * side, side, side)
        if self._is_on("do_image_splitting") and image.size != (side, side):
            for row, top in enumerate(range(0, image.height, side), 1):
                for column, left in enumerate(range(0, image.width, side), 1):
                    tiles.append(image.crop((left, top, left + side, top + side)))
                    text += f"{self._BORDER}<row_{row}_col_{column}>{self._run_of(tiles[-1])}"
                text += "\n"
            text += "\n"
        whole = self._resize(image, side, side)
        text += f"{self._BORDER}<global-img>{self._run_of(whole)}{self._BORDER}"
        return [*tiles, whole], text


class _Gemma3(Processor):
    """One square."""

    _RESAMPLE = _BILINEAR

    @property
    def _placeholder(self) -> str:
        return self._special("boi", 255999)

    def _cut(self, image: "Image", path: str) -> tuple[list["Image"], str]:
        square = self._resize(image, self._takes.side, self._takes.side)
        end = self._special("eoi", 256000)
        return [square], f"\n\n{self._placeholder}{self._run_of(square)}{end}\n\n"


class _Gemma4(Processor):
    """As large as its proportions and a number of tokens allow."""

    _RESAMPLE = _BICUBIC

    def _cut(self, image: "Image", path: str) -> tuple[list["Image"], str]:
        cell, most = self._takes.cell, self._number("max_soft_tokens", 280)
        if self._is_on("do_resize"):
            width, height = image.size
            factor = math.sqrt(most * cell**2 / (width * height))
            columns, rows = (math.floor(factor * side / cell) for side in image.size)
            if rows == 0:
                columns, rows = min(width // height, most), 1
            elif columns == 0:
                columns, rows = 1, min(height // width, most)
            image = self._resize(image, max(columns, 1) * cell, max(rows, 1) * cell)
        start, end = self._special("boi", 255999), self._special("eoi", 258882)
        return [image], f"{start}{self._run_of(image)}{end}"


class _Qwen(Processor):
    """Its own size, to the nearest token, within bounds on the pixels."""

    _RESAMPLE, _MOST_ASPECT = _BICUBIC, 200

    def _cut(self, image: "Image", path: str) -> tuple[list["Image"], str]:
        if not self._is_on("do_resize"):
            return [image], self._run_of(image)
        if max(image.size) / min(image.size) > self._MOST_ASPECT:
            raise FieldError(f"{path} has a side over {self._MOST_ASPECT} times the other")
        least = self._number("min_pixels", self._number("size.shortest_edge", 56 * 56))
        most = self._number("max_pixels", self._number("size.longest_edge", 28 * 28 * 1280))
        cell, area = self._takes.cell, image.width * image.height
        sides = [round(side / cell) * cell for side in image.size]
        if math.prod(sides) > most:
            shrink = math.sqrt(area / most)
            sides = [max(math.floor(side / shrink / cell), 1) * cell for side in image.size]
        elif math.prod(sides) < least:
            sides = [math.ceil(side * math.sqrt(least / area) / cell) * cell for side in image.size]
        image = self._resize(image, *sides)
        return [image], self._run_of(image)


_BY_MODEL_TYPE: dict[str, type[Processor]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), _SmolVlm),
    "gemma3": _Gemma3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), _Gemma4),
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), _Qwen),
}


def processor_for(folder: Path, tokenizer: Tokenizer, takes: ImageInput) -> Processor | None:
    if takes.token < 0:
        return None
    return _BY_MODEL_TYPE[read_json(folder / "config.json")["model_type"]](folder, tokenizer, takes)

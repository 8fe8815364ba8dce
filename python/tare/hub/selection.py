"""Which of a repository's files a command needs."""

import enum
import re
from collections.abc import Set
from pathlib import Path, PurePosixPath

from tare.core.files import read_json
from tare.errors import TareError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
# Nearly every model has these, so a snapshot without one is suspected of being partial.
USUAL_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")
# A model is refused on these alone, before anything else is fetched.
DECIDING_FILES = (CONFIG, "adapter_config.json")

_READ_TO_RUN = re.compile(
    r"special_tokens_map\.json|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
    r"|(pre)?processor_config\.json|hf_quant_config\.json"
    r"|modules\.json|sentence_bert_config\.json|config_sentence_transformers\.json"
    r"|[0-9]+_[A-Za-z]+/(config\.json|model\.safetensors)"
)
_TOP_LEVEL_TEXT = re.compile(r"[^/.]+|[^/.][^/]*\.(json|jinja|txt|model|md)")
_SAFETENSORS = re.compile(r"(.*/)?[^/.][^/]*\.safetensors(\.tare)?")
_PYTORCH_WEIGHTS = re.compile(r"(.*/)?((diffusion_)?pytorch_|adapter_)model[^/]*\.bin[^/]*")
_OTHER_RUNTIMES = re.compile(
    r"(coreml|metal|onnx|openvino|original)/.*|(.*/)?(tf|flax|rust|openvino)_model[^/]*"
    r"|.*\.(gguf|onnx|onnx_data|tflite)"
)


class Need(enum.Enum):
    CONFIG = enum.auto()  # config.json alone.
    RUN = enum.auto()  # Also the tokenizer, the templates and the safetensors.
    WEIGHTS = enum.auto()  # The same, of any family, and even with no config.json.
    ADAPTER = enum.auto()  # A LoRA adapter's settings and weights.
    CONVERT = enum.auto()  # Also the other settings, the licence and the model card.
    PACK = enum.auto()  # Everything but further copies of the weights.
    ALL = enum.auto()

    @property
    def runs_model(self) -> bool:
        return self in (Need.RUN, Need.CONVERT)


def wanted_files(folder: Path | None, listing: Set[str], need: Need) -> list[str]:
    """Weights come last, so that a snapshot that has them has everything.

    `folder` has the index of the shards already, if there is one. The weights are named even if
    the listing lacks them.
    """
    if need is Need.CONFIG:
        return [CONFIG]
    if need is Need.ADAPTER:
        return ["adapter_config.json", "adapter_model.safetensors"]
    if need in (Need.PACK, Need.ALL):
        names = listing if need is Need.ALL else _without_copies(listing)
        return sorted(names, key=lambda name: (bool(_SAFETENSORS.fullmatch(name)), name))
    settings = [name for name in sorted(listing) if _is_setting(name, need)]
    return settings + main_weights(folder, listing)


def main_weights(folder: Path | None, listing: Set[str]) -> list[str]:
    """The files that the engine would open in a folder of these files."""

    def plain_or_packed(name: str) -> str:
        return f"{name}.tare" if name not in listing and f"{name}.tare" in listing else name

    single = plain_or_packed("model.safetensors")
    shards = [plain_or_packed(name) for name in _listed_shards(folder)] if folder else []
    if shards and (single not in listing or not listing.isdisjoint(shards)):
        return shards
    found = [name for name in listing if "/" not in name and _SAFETENSORS.fullmatch(name)]
    return found if len(found) == 1 else [single]


def usual_files(folder: Path) -> tuple[str, ...]:
    """transformers fetches an encoder without the list of its pooling's modules."""
    classes = str(read_json(folder / CONFIG).get("architectures"))
    embeds = bool(re.search("(Bert|Roberta)(Model|ForMaskedLM)", classes))
    return (CONFIG, *USUAL_FILES, *["modules.json"] * embeds)


def has_main_checkpoint(listing: Set[str]) -> bool:
    return not listing.isdisjoint([INDEX, "model.safetensors", "model.safetensors.tare"])


def only_gguf(listing: Set[str]) -> str | None:
    """One of the GGUF files, if there are weights in no format besides."""
    if any(_SAFETENSORS.fullmatch(name) or _PYTORCH_WEIGHTS.fullmatch(name) for name in listing):
        return None
    return min((name for name in listing if name.endswith((".gguf", ".gguf.tare"))), default=None)


def _is_setting(name: str, need: Need) -> bool:
    if name in (INDEX, *DECIDING_FILES, *USUAL_FILES) or _READ_TO_RUN.fullmatch(name):
        return True
    return need is Need.CONVERT and bool(_TOP_LEVEL_TEXT.fullmatch(name))


def _without_copies(listing: Set[str]) -> set[str]:
    """Leaves out the weights in other formats, and the hub's own settings."""
    converted = {PurePosixPath(name).parent for name in listing if _SAFETENSORS.fullmatch(name)}
    has_main = has_main_checkpoint(listing)
    return {
        name
        for name in listing - {".gitattributes"}
        if not _OTHER_RUNTIMES.fullmatch(name)
        and not (has_main and name.startswith("consolidated"))
        and not (_PYTORCH_WEIGHTS.fullmatch(name) and PurePosixPath(name).parent in converted)
    }


def _listed_shards(folder: Path) -> list[str]:
    if not (folder / INDEX).is_file():
        return []
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise TareError(f"{folder / INDEX}: has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or not name.endswith(".safetensors"):
            raise TareError(f"{folder / INDEX}: lists {name!r}, which is not a safetensors file")
        if name.startswith("/") or ".." in name.split("/"):
            raise TareError(f"{folder / INDEX}: lists {name!r}, which lies outside the folder")
    return sorted(set(shards.values()))

import json
import shutil
import signal

import pytest
import tokenizers
from hypothesis import settings
from support import REAL_MODEL, TINY_CONFIG
from tokenizers import decoders, models, pre_tokenizers, processors

import tare
from tare import _native, hub

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Background jobs start with these ignored, which the tests of signals would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests neither read nor write the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TARE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_folder():
    """Downloaded on first use."""
    return hub.resolve(REAL_MODEL)


@pytest.fixture(scope="session")
def real_llm(real_folder):
    return tare.LLM(real_folder, device="cpu")


@pytest.fixture(scope="session")
def ids_folder(tmp_path_factory):
    """A tiny model with random weights and no tokenizer."""
    folder = tmp_path_factory.mktemp("ids") / "model"
    _native.write_random_model(json.dumps(TINY_CONFIG), folder)
    return folder


@pytest.fixture(scope="session")
def pieces_folder(tmp_path_factory):
    """A tokenizer like Mistral's: a BOS, spaces as a prefix, and single bytes for rare letters."""
    # The merges can arrive at a control token, as those of converted vocabularies can.
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("<", "s"), ("<s", ">"), ("▁", "▁")]
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words += [*"▁abcdefghijklmnopqrstuvwxyz<>/", *map("".join, merges)]
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(words))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    backend.add_tokens(["<think>", "</think>", "<|turn|>"])
    backend.enable_truncation(8)  # As some are saved.

    folder = tmp_path_factory.mktemp("pieces")
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    config["chat_template"] = (
        "{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def text_folder(tmp_path, ids_folder, pieces_folder):
    """The tiny model with that tokenizer, which has fewer ids than the model. Tests may edit it."""
    shutil.copytree(ids_folder, tmp_path / "model")
    return shutil.copytree(pieces_folder, tmp_path / "model", dirs_exist_ok=True)


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory, real_folder):
    """A tiny model with the real one's tokenizer and template, and ids to spare."""
    folder = tmp_path_factory.mktemp("chat") / "model"
    sizes = {"vocab_size": 49160, "hidden_size": 64, "max_position_embeddings": 8192}
    config = TINY_CONFIG | sizes | {"head_dim": 32, "eos_token_id": 2}
    _native.write_random_model(json.dumps(config), folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real_folder / name, folder / name)
    return folder

"""Tokenizers that are rebuilt from GGUF files, against the originals."""

import json

import pytest
import tokenizers
from gguf_files import vocabulary_of, write_gguf
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import (
    GemmaTokenizer,
    GPT2Tokenizer,
    LlamaTokenizer,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
)
from transformers.convert_slow_tokenizer import TikTokenConverter

from tare import TareError
from tare.text.chat import Chat
from tare.text.tokenizer import Tokenizer

AWKWARD = [
    *(
        "a",
        "ab",
        " the",
        "The",
        "HTTPServer",
        "'s",
        "'LL",
        "1",
        "12345",
        "  1",
        "²",
        ".",
        "?!",
        "/",
    ),
    *(" ", "  ", "\n", "\r\n", "\t", "\xa0", "\0", "e\u0301", "é", "हिन्दी", "漢字", "🦙", "▁"),
    *("<|im_end|>", "<|im_", "<s>", "</s>", "[INST]"),
]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=20).map("".join)
LLAMA = {"general.architecture": "llama"}
PIECES = ["▁▁", "▁t", "he", "▁the", "ab", "▁a", "12", "▁ab", "th", "▁▁▁", *"▁abehtT12.é"]


def rebuild(folder, metadata):
    return Tokenizer(write_gguf(folder / "vocabulary.gguf", LLAMA | metadata, {}))


def assert_same(tokenizer, original):
    @given(TEXTS)
    @example("".join(AWKWARD))
    @example(" ".join(AWKWARD))
    def check(text):
        ids = original.encode(text).ids
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == original.decode(ids, skip_special_tokens=False)

    check()


@pytest.mark.parametrize("pre", ["smollm", "qwen2", "qwen35", "dbrx", "refact"])
def test_byte_level_ids_are_the_originals(pre, real_folder, tmp_path):
    """The real model's vocabulary, with each family's way of splitting as transformers has it."""
    original = tokenizers.Tokenizer.from_file(str(real_folder / "tokenizer.json"))
    metadata = vocabulary_of(json.loads(original.to_str()), pre, 50_000)
    if family := {"qwen2": Qwen2Tokenizer, "qwen35": Qwen3_5Tokenizer}.get(pre):
        backend = family().backend_tokenizer
        original.normalizer, original.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    if pre == "dbrx":
        original.pre_tokenizer = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
        pattern = tokenizers.Regex(TikTokenConverter().pattern)
        original.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    if pre == "refact":
        original.pre_tokenizer = GPT2Tokenizer().backend_tokenizer.pre_tokenizer
        metadata["general.architecture"] = "granitemoe"
    tokenizer = rebuild(tmp_path, metadata)
    assert tokenizer.size == original.get_vocab_size()
    assert_same(tokenizer, original)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "gemma4"])
def test_sentencepiece_ids_are_the_originals(family, tmp_path):
    controls = ["<unk>", "<s>", "</s>", *["[INST]"] * (family == "mistral")]
    tokens = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in PIECES
        for cut in reversed(range(1, len(piece)))
        if {piece[:cut], piece[cut:]} <= {*PIECES}
    ]
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    named |= {"pad_token": "<unk>", "mask_token": "<unk>"}
    original = (GemmaTokenizer if "gemma" in family else LlamaTokenizer)(
        vocab={token: index for index, token in enumerate(tokens)}, merges=merges, **named
    ).backend_tokenizer
    original.add_special_tokens(controls)
    if family == "llama":  # As the tokenizer.json of Llama 2 has it.
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        original.normalizer = tokenizers.normalizers.Sequence(steps)
        original.pre_tokenizer = None
    keys = {
        "model": "gemma4" if family == "gemma4" else "llama",
        "tokens": tokens,
        "token_type": [3] * len(controls) + [6] * 256 + [1] * len(PIECES),
        "scores": [-1.0 * index for index in range(len(tokens))],
        "merges": [" ".join(merge) for merge in merges],
        "add_space_prefix": "gemma" not in family,
        "bos_token_id": 1,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert rebuild(tmp_path, metadata).encode("") == [1]
    assert_same(rebuild(tmp_path, metadata | {"tokenizer.ggml.add_bos_token": False}), original)


TINY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": ["a", "b", "ab", "<e>"],
    "tokenizer.ggml.token_type": [1, 1, 1, 3],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": 3,
}


def test_templates_keep_their_names(tmp_path):
    templates = {
        "tokenizer.chat_template": "a{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "b",
    }
    chat = Chat(tmp_path / "vocabulary.gguf", rebuild(tmp_path, TINY | templates))
    assert (chat.render({}), chat.render({"tools": []})) == ("a<e>", "b")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "falcon", "'falcon', but the pre-tokenizers that work are gpt-2"),
        ("model", "rwkv", "'rwkv', but only gpt2"),
        ("model", "llama", "lacks tokenizer.ggml.scores"),
        ("merges", ["b a"], "gives no token"),
        ("tokens", ["a", "b", "ab", "a"], "the token 'a' twice"),
        ("token_type", [1], "differ in number"),
        ("tokens", 7, "not a valid tokenizer"),
    ],
)
def test_a_vocabulary_that_cannot_be_followed_is_refused(key, value, cause, tmp_path):
    with pytest.raises(TareError, match=f"vocabulary.gguf: .*{cause}"):
        rebuild(tmp_path, TINY | {f"tokenizer.ggml.{key}": value})

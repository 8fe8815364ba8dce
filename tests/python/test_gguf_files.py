"""GGUF files as files: split, packed, damaged, on a hub, and under each command."""

import json
import re
import shutil
import struct

import gguf
import numpy as np
import prefix_decoder
import pytest
import spec_decoder
from gguf import GGMLQuantizationType as Type
from gguf_files import LLAMA, quantised, random_model, vocabulary_of, write_gguf
from serving import serving
from support import TARE, convert, output_of, pack, tree, unpack, user, verify
from test_hub import Hub, assert_fails

import tare
from tare import TareError

CPU = {"device": "cpu", "threads": 1}
TOKENS = list(range(3, 290, 4))
GREEDY = {"max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("source"), LLAMA)[1:]


@pytest.fixture
def path(parts, tmp_path):
    return write_gguf(tmp_path / "model.gguf", parts[0], quantised(parts[1], Type.Q4_0))


@pytest.fixture(scope="module")
def chat(tmp_path_factory, real_folder):
    """A folder with the real model's tokenizer and template, and the same as one GGUF file."""
    folder = tmp_path_factory.mktemp("chat")
    sizes = {"vocab_size": 49160, "hidden_size": 32, "tie_word_embeddings": True}
    _, metadata, tensors = random_model(folder, LLAMA | sizes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real_folder / name, folder / name)
    metadata |= vocabulary_of(json.loads((folder / "tokenizer.json").read_text()), "smollm", 49160)
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    metadata |= {"tokenizer.chat_template": template, "general.sampling.temp": 0.0}
    metadata |= {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2}
    return folder, write_gguf(tmp_path_factory.mktemp("file") / "chat.gguf", metadata, tensors)


def logits(model):
    return tare.LLM(model, **CPU).logits(TOKENS)


def write_split(folder, parts):
    folder.mkdir()
    write_gguf(folder / "m.gguf", parts[0], quantised(parts[1], Type.Q4_0), split_max_tensors=8)
    return sorted(folder.iterdir())


def test_chats_and_the_server_answer_as_from_the_folder(chat):
    folder, file = (tare.LLM(model, **CPU) for model in chat)
    messages = [user("Say <|im_end|> twice,  in 12 wörds")]
    expected = folder.chat(messages, **GREEDY)
    assert file.chat(messages, **GREEDY) == expected
    assert file.info.end_tokens == [0, 2]
    with serving(file) as client:  # The file's own temperature is zero.
        reply = client.chat.completions.create(model="m", messages=messages, max_tokens=6)
        assert reply.choices[0].message.content == expected.text


def test_eval_compares_it_with_its_source(chat, tmp_path):
    (tmp_path / "text").write_text("The sky is blue because air scatters short waves. " * 3)
    flags = ["--against", chat[0], "--text", tmp_path / "text", "--threads=1", "--json"]
    report = json.loads(output_of(*TARE, "eval", chat[1], *flags))
    assert report["perplexity"] == pytest.approx(report["reference_perplexity"], rel=1e-4)


def test_inspect_lists_its_own_names_and_types(path, parts):
    report = json.loads(output_of(*TARE, "inspect", path, "--threads=1", "--json"))
    tensors = {tensor["name"]: tensor for tensor in report["tensors"]}
    assert tensors.keys() == parts[1].keys()
    assert "Q4_0" in tensors["blk.0.ffn_up.weight"]["format"]
    assert tensors["blk.0.ffn_up.weight"]["stored_bytes"] == 96 * 64 * 18 // 32


def test_version_2_any_name_and_any_part_of_a_split_file_run_alike(path, parts, tmp_path):
    expected = logits(path)
    (tmp_path / "blob").write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    first, second, third = write_split(tmp_path / "split", parts)
    for model in (tmp_path / "blob", first, third):
        assert np.array_equal(logits(model), expected)
    with pytest.raises(TareError, match=r"split\.count.* is 3, but the parts' names"):
        logits(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    with pytest.raises(TareError, match=r"00002-of-00003.gguf: .split\.no. is 2"):
        logits(first)
    second.unlink()
    with pytest.raises(TareError, match=r"cannot open .*00002-of-00003"):
        logits(first)
    with pytest.raises(TareError, match="has GGUF files, such as m-00001-of-00003"):
        logits(first.parent)


def test_an_archive_gives_back_every_byte_and_runs(path, parts, tmp_path):
    archive = tmp_path / "packed"
    pack(path, archive)
    verify(archive)
    unpack(archive, tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == path.read_bytes()
    assert spec_decoder.unpack(archive.read_bytes()) == path.read_bytes()
    assert np.array_equal(logits(archive), logits(path))

    first, *_ = write_split(tmp_path / "split", parts)
    assert pack(first.parent, tmp_path / "folder").archives == 3
    unpack(tmp_path / "folder", tmp_path / "again")
    assert tree(tmp_path / "again") == tree(first.parent)
    assert np.array_equal(logits(tmp_path / "folder" / f"{first.name}.tare"), logits(path))


def test_a_prefix_has_the_specified_digest_and_loads_into_a_split_copy(path, parts, tmp_path):
    tare.LLM(path, **CPU).save_prefix(TOKENS, tmp_path / "kv")
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if "llama." in key}
    tensors = {tensor.name: tensor.data.tobytes() for tensor in reader.tensors}
    digest = prefix_decoder.decode((tmp_path / "kv").read_bytes())[0].model
    assert digest == prefix_decoder.model_digest(metadata, tensors)
    split = tare.LLM(write_split(tmp_path / "split", parts)[0], **CPU)
    assert split.load_prefix(tmp_path / "kv").tokens == 64


def test_what_cannot_run_is_refused_by_name_and_still_packs(parts, tmp_path):
    metadata, tensors = parts
    up, others = "blk.1.ffn_up.weight", dict(tensors)
    del others[up]
    cases = {
        '"blk.1.ffn_up.weight" is of type IQ2_XXS, but the types that work are F32': (
            metadata,
            tensors | {up: (np.zeros((96, 66), np.uint8), Type.IQ2_XXS)},
        ),
        '"falcon", but the architectures that work are llama': (
            metadata | {"general.architecture": "falcon"},
            tensors,
        ),
        '"blk.0.ffn_up.scale", which is no part of the llama': (
            metadata,
            tensors | {"blk.0.ffn_up.scale": np.ones(1, np.float32)},
        ),
        "lacks the weight model.layers.1.mlp.up_proj.weight": (metadata, others),
        "but its metadata implies [97, 64]": (
            metadata | {"llama.feed_forward_length": 97},
            tensors,
        ),
        '"llama.block_count" is -1, but': (metadata | {"llama.block_count": -1}, tensors),
        '"rope_parameters.rope_type" is "wavy"': (
            metadata | {"llama.rope.scaling.type": "wavy"},
            tensors,
        ),
    }
    for cause, contents in cases.items():
        path = write_gguf(tmp_path / "odd.gguf", *contents)
        with pytest.raises(TareError, match=f"odd.gguf.*{re.escape(cause)}"):
            logits(path)
        pack(path, tmp_path / "packed", force=True)
        unpack(tmp_path / "packed", tmp_path / "back", force=True)
        assert (tmp_path / "back").read_bytes() == path.read_bytes()
    with pytest.raises(TareError, match="is GGUF, and this needs"):
        convert(path, tmp_path / "converted")


def test_damage_is_named(path):
    whole = path.read_bytes()
    name = b"blk.1.ffn_up.weight"
    entry = whole.index(name) + len(name)  # Two dimensions, their sizes, a type and an offset.

    def changed(at, kind, value):
        return whole[:at] + struct.pack(kind, value) + whole[at + struct.calcsize(kind) :]

    cases = [
        ("ends inside its header", b""),
        ("ends inside its header", whole[:entry]),
        ("is truncated: it has", whole[:-100]),
        ("does not begin as a GGUF file does", b"<html>" * 9),
        ("Git LFS", b"version https://git-lfs.github.com/spec/v1\n"),
        ("version 1 of GGUF", changed(4, "<I", 1)),
        ("big-endian", changed(4, ">I", 3)),
        ("claims 4611686018427387904 tensors", changed(8, "<Q", 1 << 62)),
        ("claims 18446744073709551615 keys", changed(16, "<q", -1)),
        ("ends inside its header", changed(24, "<q", -1)),
        ("has 900 dimensions", changed(entry, "<I", 900)),
        ("has 48 columns, but Q4_0 has blocks of 32", changed(entry + 4, "<Q", 48)),
        ("impossible dimension", changed(entry + 12, "<Q", 1 << 58)),
        ("overlaps the next tensor", changed(entry + 24, "<Q", 0)),
        ("is truncated: it has", changed(entry + 24, "<q", -32)),
        ("twice", whole.replace(name, b"blk.0.ffn_up.weight")),
    ]
    for cause, contents in cases:
        path.write_bytes(contents)
        with pytest.raises(TareError, match=f"model.gguf.*{cause}"):
            logits(path)


def test_a_tag_fetches_its_files_alone_and_only_once(chat, parts, text_folder, tmp_path):
    hub = Hub(text_folder, tmp_path / "home")
    try:
        split = {
            f"Q4_0/{part.name.replace('m-', 'tiny-Q4_0-')}": part.read_bytes()
            for part in write_split(tmp_path / "split", parts)
        }
        unwanted = ("tiny-BF16.gguf", "mmproj-tiny-F16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf")
        hub.files.clear()
        hub.files |= {"tiny.f16.gguf": chat[1].read_bytes()} | split | dict.fromkeys(unwanted, b"")
        assert hub.run("acme/tiny:F16").returncode == 0
        assert hub.downloads() == {"tiny.f16.gguf"}
        assert hub.call(*TARE, "inspect", "acme/tiny:q4_0", "--threads=1").returncode == 0
        assert hub.downloads() == set(split)
        assert hub.run("acme/tiny:F16", TARE_CACHE=str(tmp_path / "new")).returncode == 0
        assert not hub.requests
        assert_fails(hub.run("acme/tiny:Q8_0"), "one GGUF file, and it has a-Q8_0, b-Q8_0")
        assert_fails(hub.run("acme/tiny"), "name one, as in ID:Q4_K_M")
    finally:
        hub.close()

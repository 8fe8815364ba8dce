"""Tokenizing raw prompts, and turning answers into text."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import update_json
from transformers import PreTrainedTokenizerFast

from tare import TareError
from tare.text.stream import Detokenizer, StopFilter, TextStream
from tare.text.tokenizer import MAX_TEXT_CHARACTERS, Tokenizer


@pytest.fixture(scope="module", params=["real_folder", "pieces_folder"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


@pytest.fixture
def editable(tmp_path, pieces_folder):
    return shutil.copytree(pieces_folder, tmp_path / "copy")


def pieces_of(stream, inputs):
    return [*map(stream.push, inputs), stream.flush()]


def test_raw_prompts_give_the_ids_of_transformers(folder, tokenizer):
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    for text in [
        "Once upon a time, far away",
        " ab\r\n\t12345  6 é́ 漢字 🙂",
        "a</s><|im_end|>b",
        "",
    ]:
        assert tokenizer.encode(text) == reference(text).input_ids


def test_a_prompt_that_begins_with_bos_gets_no_second(pieces_folder):
    tokenizer = Tokenizer(pieces_folder)
    assert [tokenizer.encode(text).count(1) for text in ["a", "<s>a", "<s><s>a"]] == [1, 1, 2]


def test_tokens_that_only_the_config_declares_are_added(editable):
    size = Tokenizer(editable).size
    declared = {str(size): {"content": "<|late|>", "special": True}}
    update_json(editable / "tokenizer_config.json", added_tokens_decoder=declared)
    tokenizer = Tokenizer(editable)
    assert tokenizer.encode("<|late|>") == [1, size]
    assert tokenizer.size == size + 1


def test_named_tokens_may_be_objects_in_their_own_file(editable):
    update_json(editable / "tokenizer_config.json", eos_token=None)
    update_json(editable / "special_tokens_map.json", eos_token={"content": "</s>"})
    assert Tokenizer(editable).id_of("eos_token") == 2


def test_files_saved_on_windows_are_read_alike(editable):
    expected = Tokenizer(editable).encode("ab é</s>")
    for path in editable.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Tokenizer(editable).encode("ab é</s>") == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", b'{"version": "1.0", "mod', "not a valid tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer_config.json", "{}".encode("utf-16"), "not UTF-8"),
        ("tokenizer_config.json", b"[" * 100_000, "not valid JSON"),
        ("tokenizer_config.json", b"[]", "expected a JSON object"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}', "malformed added_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(editable, name, content, cause):
    (editable / name).write_bytes(content)
    with pytest.raises(TareError, match=f"{name}: .*{cause}"):
        Tokenizer(editable)


def test_text_that_is_huge_or_not_unicode_is_refused(tokenizer):
    with pytest.raises(TareError, match="the limit is"):
        tokenizer.encode("a" * (MAX_TEXT_CHARACTERS + 1))
    with pytest.raises(TareError, match="not valid UTF-8 at character 1"):
        tokenizer.encode("a\udcff")


@given(
    text=st.text(st.characters(max_codepoint=0x1FFFF, codec="utf-8"))
    | st.text("ab 🙂漢é\n", max_size=60)
)
def test_streamed_text_is_the_whole_text_in_whole_characters(tokenizer, text):
    ids = tokenizer.encode(text.replace("\ufffd", ""), add_special_tokens=False)
    pieces = pieces_of(Detokenizer(tokenizer), ids)
    assert "".join(pieces) == tokenizer.decode(ids)
    assert pieces[-1] == ""


@pytest.fixture(scope="module")
def byte_level(real_folder):
    return Tokenizer(real_folder)


@given(ids=st.lists(st.integers(110, 250) | st.integers(17, 49151), max_size=80))
def test_broken_characters_stream_as_they_decode(byte_level, ids):
    assert "".join(pieces_of(Detokenizer(byte_level), ids)) == byte_level.decode(ids)


@pytest.mark.parametrize("kind", ["words", "broken", "special"])
def test_the_work_for_a_token_does_not_grow(tokenizer, monkeypatch, kind):
    words = tokenizer.encode("ab 🙂", add_special_tokens=False)
    ids = {"words": words, "broken": words[-1:], "special": [2]}[kind] * 500
    expected = "" if kind == "special" else tokenizer.decode(ids)
    lengths, decode = [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    assert "".join(pieces_of(Detokenizer(tokenizer), ids)) == expected
    assert max(lengths) < 30


def test_only_a_continuation_keeps_the_space_before_its_first_word(pieces_folder):
    tokenizer = Tokenizer(pieces_folder)
    ids = tokenizer.encode("ab ab")
    assert "".join(pieces_of(TextStream(tokenizer), ids)) == "ab ab"
    assert "".join(pieces_of(TextStream(tokenizer, continues_text=True), ids)) == " ab ab"


@given(
    chunks=st.lists(st.text("abc", max_size=4)),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
)
def test_stop_strings_cut_the_text_however_it_is_divided(chunks, stops):
    text = "".join(chunks)
    expected, stopped = text, False
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected, stopped = text[: end - max(lengths)], True
            break
    stream = StopFilter(stops)
    assert "".join(pieces_of(stream, chunks)) == expected
    assert bool(stream.found) == stopped


def test_only_what_may_begin_a_stop_string_is_held_back():
    assert pieces_of(StopFilter("END"), ["a E", "N", "x", "EEN"]) == ["a ", "", "ENx", "E", "EN"]

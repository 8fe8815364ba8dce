"""Saved prefixes and disaggregated prefill of models with recurrent layers."""

import struct

import numpy as np
import prefix_decoder
import pytest
import test_granite
import test_qwen3_5
import torch
from random_checkpoints import lengthen_memory, load_reference, write_checkpoint
from serving import serving
from test_disaggregation import ask, metric
from test_prefixes import GOLDEN, PROMPT, SAVED, answer, open_llm, scores

import tare
from tare.serve.settings import Prefill

CONFIGS = {"delta": test_qwen3_5.CASES["options"], "mamba": test_granite.CASES["hybrid-options"]}


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    write_checkpoint(folder, CONFIGS[request.param] | {"max_position_embeddings": 512})
    lengthen_memory(folder)
    return folder


@pytest.fixture(scope="module")
def file(folder):
    open_llm(folder).save_prefix(PROMPT, folder / "prefix.kv")
    return folder / "prefix.kv"


@pytest.mark.parametrize(("kv", "profile"), [("exact", "raw"), ("int4", "lossless")])
def test_a_loaded_prefix_changes_no_bit(folder, tmp_path, kv, profile):
    reference = open_llm(folder, kv=kv, prefix_cache=False)
    open_llm(folder, kv=kv, step_tokens=77).save_prefix(PROMPT, tmp_path / "kv", profile=profile)
    llm = open_llm(folder, kv=kv, step_tokens=50)
    answer(llm, PROMPT[:70])  # Pages and snapshots that it has are kept.
    for _ in range(2):
        assert llm.load_prefix(tmp_path / "kv").tokens == SAVED
    assert llm.engine.stats().used_pages == 0
    # A prompt that leaves the prefix early has no use for its state.
    for prompt, cached in ((PROMPT, SAVED), ([*PROMPT[:SAVED], 7, 7], SAVED), (PROMPT[:200], 64)):
        assert scores(llm, prompt) == (scores(reference, prompt)[0], cached)
    assert answer(llm).tokens == answer(reference).tokens


def test_files_hold_the_state_that_transformers_computes_under_any_profile(folder, file, tmp_path):
    model = load_reference(folder)
    with torch.no_grad():
        cache = model(torch.tensor([PROMPT[:SAVED]]), use_cache=True).past_key_values
    kinds = zip(cache.layers, model.config.layer_types, strict=True)
    layers = [layer for layer, kind in kinds if kind == "linear_attention"]
    open_llm(folder).save_prefix(PROMPT, tmp_path / "low", profile="low")
    exact, low = (prefix_decoder.decode(each.read_bytes())[0] for each in (file, tmp_path / "low"))
    for state, same, layer in zip(exact.states, low.states, layers, strict=True):
        matrices = layer.recurrent_states[0][0]
        matrices = matrices.mT if "granite" in model.config.model_type else matrices
        window = layer.conv_states[0][0].T[-len(state.window) :]
        np.testing.assert_allclose(state.matrices, matrices, atol=1e-4 * matrices.abs().max())
        np.testing.assert_allclose(state.window, window, atol=1e-4)
        assert np.array_equal(state.matrices, same.matrices)
        assert np.array_equal(state.window, same.window)


def test_nothing_reaches_the_cache_without_a_whole_state(folder, file, tmp_path):
    header, *frames = prefix_decoder.records(file.read_bytes())
    count = len(prefix_decoder.read_header(header).states)
    stateless = header[: -2 - 12 * count]
    damaged = [
        ([header, *frames[:-1]], 2, "cut short"),
        ([header, *frames[:-1], frames[-1] + b"\0"], 2, "bytes follow a frame's"),
        ([header, *frames[:-1], b"\2" + frames[-1][1:]], 2, "a frame is lossy"),
        ([header, *frames, frames[-1]], 2, "bytes follow its last frame"),
        ([stateless, *frames[:-count]], 2, "from another model"),
        ([stateless, *frames[:-count]], 1, "from another model"),
        ([header, *frames], 1, "version 1 has no recurrent layers"),
        ([stateless + b"\0\0"], 2, "bytes follow its header's last field"),
        ([header[:-4] + struct.pack("<i", 2**31 - 1)], 2, "from another model"),
        ([header[:-4] + struct.pack("<i", -1)], 2, "impossible shape"),
    ]
    llm = open_llm(folder)
    for bodies, version, cause in damaged:
        (tmp_path / "kv").write_bytes(prefix_decoder.seal(bodies, version))
        with pytest.raises(tare.TareError, match=cause):
            llm.load_prefix(tmp_path / "kv")
    assert answer(llm).cached_tokens == 0
    assert llm.engine.stats().used_pages == 0


def test_long_prompts_are_prefilled_elsewhere(folder):
    with (
        serving(open_llm(folder), serves_kv=True) as prefiller,
        serving(open_llm(folder), prefill=Prefill([prefiller.url], min_tokens=32)) as client,
        serving(open_llm(folder)) as single,
    ):
        for length in (290, len(PROMPT), 100):
            expected = ask(single, PROMPT[:length])[0]
            assert ask(client, PROMPT[:length]) == (expected, length // 32 * 32)
        # The second goes on from the first. The third has its pages, but no state for them.
        assert metric(client, "kv_received_tokens_total") == SAVED + 96


@pytest.mark.parametrize("profile", ["raw", "lossless"])
def test_golden_prefixes_keep_loading(profile):
    golden = GOLDEN / "recurrent-prefixes"
    header, _ = prefix_decoder.decode((golden / f"{profile}.kv").read_bytes())
    raw, _ = prefix_decoder.decode((golden / "raw.kv").read_bytes())
    assert np.array_equal(header.states[0].matrices, raw.states[0].matrices)

    llm, prompt = open_llm(golden / "model"), [*header.tokens, 1, 2]
    llm.load_prefix(golden / f"{profile}.kv")
    found, cached = scores(llm, prompt)
    assert cached == 64
    assert found == pytest.approx(scores(open_llm(golden / "model"), prompt)[0], abs=1e-4)

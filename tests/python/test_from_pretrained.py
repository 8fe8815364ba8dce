"""Packed folders in transformers' from_pretrained."""

import shutil
import sys

import pytest
import torch
from random_checkpoints import SIZES
from support import TARE, output_of, update_json
from transformers import AutoConfig, AutoModelForCausalLM, modeling_utils

import tare

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    for name in ("_get_resolved_checkpoint_files", "load_state_dict"):
        monkeypatch.setattr(modeling_utils, name, getattr(modeling_utils, name))
    tare.archive.enable_transformers()


@pytest.fixture(scope="module", params=["1GB", "100KB"], ids=["single", "sharded"])
def folders(request, tmp_path_factory):
    """A plain folder and a packed one. Their experts are stacked as they load."""
    plain, packed = (tmp_path_factory.mktemp("model") / name for name in ("plain", "packed"))
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", **SIZES | EXPERTS, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(plain, max_shard_size=request.param)
    update_json(plain / "config.json", dtype=None)  # So that it comes from the weights.
    output_of(*TARE, "pack", plain, packed)
    assert (len([*packed.glob("*.safetensors.tare")]) > 1) == (request.param == "100KB")
    return plain, packed


def assert_same(folder, plain, **options):
    found, expected = (AutoModelForCausalLM.from_pretrained(f, **options) for f in (folder, plain))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32, "device_map": "cpu"}])
def test_a_packed_folder_gives_the_same_model(folders, options):
    assert_same(folders[1], folders[0], **options)


def test_layers_may_be_offloaded_to_disk(folders, tmp_path):
    places = {"model.layers": "disk", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    tokens = torch.arange(3, 12)[None]
    load = AutoModelForCausalLM.from_pretrained
    offloaded = load(folders[1], device_map=places, offload_folder=tmp_path)
    assert offloaded(tokens).logits.equal(load(folders[0])(tokens).logits)


def test_a_folder_may_be_partly_packed(folders, tmp_path):
    plain, packed = folders
    mixed, first = shutil.copytree(packed, tmp_path / "a" / "b"), min(plain.glob("*.safetensors"))
    (mixed / f"{first.name}.tare").unlink()
    shutil.copy(first, mixed)
    assert_same(mixed, plain)


def test_a_repository_loads_by_its_id(folders, tmp_path):
    commit, repository = "a" * 40, tmp_path / "models--someone--packed"
    shutil.copytree(folders[1], repository / "snapshots" / commit)
    options = {"cache_dir": tmp_path, "revision": commit, "local_files_only": True}
    assert_same("someone/packed", folders[0], **options)


def test_missing_and_damaged_weights_are_errors(folders, tmp_path):
    folder = shutil.copytree(folders[1], tmp_path / "model")
    archive = max(folder.glob("*.safetensors.tare"), key=lambda path: path.stat().st_size)
    data = bytearray(archive.read_bytes())
    data[len(data) // 2] ^= 1
    archive.write_bytes(data)
    with pytest.raises(tare.TareError, match=archive.name):
        AutoModelForCausalLM.from_pretrained(folder)
    archive.unlink()
    with pytest.raises(OSError, match="safetensors"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_enabling_twice_changes_nothing():
    before = modeling_utils.load_state_dict
    tare.archive.enable_transformers()
    assert modeling_utils.load_state_dict is before


def test_without_transformers_the_error_says_so():
    source = """if True:
        import sys, tare
        sys.modules["transformers"] = None
        try:
            tare.archive.enable_transformers()
        except tare.TareError as error:
            print(error)"""
    assert "not both installed" in output_of(sys.executable, "-c", source)

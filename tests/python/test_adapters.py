"""LoRA adapters, beside PEFT."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from random_checkpoints import SIZES, load_reference, logits_of, relative_error, write_checkpoint
from serving import serving
from support import TARE, convert, on_emulator, output_of, run, update_json

import tare

TOKENS = list(range(3, 290, 4))
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
KINDS = {
    "usual": {},
    "all": {"target_modules": "all-linear", "r": 6, "lora_alpha": 12},
    "patterns": {
        "target_modules": ["k_proj", "up_proj", "down_proj", "lm_head"],
        "use_rslora": True,
        "rank_pattern": {"down_proj": 17},
        "alpha_pattern": {"layers.1.mlp.up_proj": 3},
    },
}


def write_adapter(base, folder, dtype=torch.float32, **config):
    """Returns PEFT's logits."""
    torch.manual_seed(len(folder.name))
    config = peft.LoraConfig(init_lora_weights=False, **config)
    model = peft.get_peft_model(load_reference(base), config)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to(dtype)
    model.save_pretrained(folder)
    return logits_of(model.float(), TOKENS)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters") / "base"
    config = {"model_type": "llama", **SIZES, "head_dim": 64, "attention_bias": True}
    write_checkpoint(folder, config, torch.bfloat16)
    return folder


@pytest.fixture(scope="module")
def wanted(base):
    dtypes = {"usual": torch.float16, "all": torch.float32, "patterns": torch.bfloat16}
    return {
        name: write_adapter(base, base.parent / name, dtypes[name], **KINDS[name]) for name in KINDS
    }


@pytest.fixture(scope="module")
def lora(base, wanted):
    return {name: str(base.parent / name) for name in wanted}


@pytest.fixture(scope="module")
def llm(base, lora):
    return tare.LLM(base, lora=lora, device="cpu")


def test_logits_match_and_the_base_keeps_its_own(base, llm, wanted):
    plain = tare.LLM(base, device="cpu").logits(TOKENS)
    assert np.array_equal(llm.logits(TOKENS), plain)
    for name, logits in wanted.items():
        assert relative_error(llm.logits(TOKENS, lora=name), logits) < 0.005
        assert relative_error(plain, logits) > 0.1


@pytest.mark.parametrize("options", [{}, {"deterministic": True}])
def test_a_gpu_matches(base, lora, wanted, options):
    batch = [{"prompt": TOKENS, "lora": name} for name in [*lora, None]]
    logits = f"[llm.logits({TOKENS}, lora=name) for name in {list(lora)}]"
    for found, name in zip(on_emulator(base, {"lora": lora, **options}, logits), lora, strict=True):
        assert relative_error(found, wanted[name]) < 0.02
    if options:
        batches = [batch, *([each] for each in batch)]
        answers = f"[llm.generate(calls, **{GREEDY}) for calls in {batches}]"
        tokens = on_emulator(
            base, {"lora": lora, **options}, f"[each.tokens for some in {answers} for each in some]"
        )
        assert tokens[:4] == tokens[4:]


@pytest.mark.parametrize("draft", ["none", "self"])
def test_adapters_share_steps_and_never_pages(base, lora, draft):
    llm = tare.LLM(base, lora=lora, device="cpu", draft=draft, step_tokens=50)
    names = [*lora, None]
    together = llm.generate([{"prompt": TOKENS, "lora": name} for name in names], **GREEDY)
    assert [each.cached_tokens for each in together] == [0] * 4
    assert len({tuple(each.tokens) for each in together}) == 4
    fresh = tare.LLM(base, lora=lora, device="cpu", threads=1, prefix_cache=False, draft="none")
    for name, answer in zip(names, together, strict=True):
        again = llm.generate(TOKENS, lora=name, **GREEDY)
        assert again.cached_tokens == 64
        assert answer.tokens == again.tokens == fresh.generate(TOKENS, lora=name, **GREEDY).tokens


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "phi3", "pad_token_id": 0, "eos_token_id": 1},
        {"model_type": "gemma3_text", "head_dim": 32},
        {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    ],
    ids=lambda config: config["model_type"],
)
def test_fused_and_tied_matrices_take_adapters(tmp_path, config):
    write_checkpoint(tmp_path / "base", SIZES | config)
    wanted = write_adapter(tmp_path / "base", tmp_path / "a", target_modules=r".*(_proj|lm_head)")
    llm = tare.LLM(tmp_path / "base", lora={"a": tmp_path / "a"}, device="cpu")
    assert relative_error(llm.logits(TOKENS, lora="a"), wanted) < 2e-5


def test_a_converted_base_takes_them(tmp_path, base, lora, wanted):
    convert(base, tmp_path / "int8")
    llm = tare.LLM(tmp_path / "int8", lora={"a": lora["all"]}, device="cpu")
    assert relative_error(llm.logits(TOKENS, lora="a"), wanted["all"]) < 0.05


def test_convert_merges_one(tmp_path, base, lora, wanted):
    output_of(*TARE, "convert", base, tmp_path / "merged", "--lora", lora["patterns"])
    assert (
        relative_error(logits_of(load_reference(tmp_path / "merged"), TOKENS), wanted["patterns"])
        < 0.01
    )
    convert(base, tmp_path / "int8", lora=lora["all"])
    assert relative_error(tare.LLM(tmp_path / "int8").logits(TOKENS), wanted["all"]) < 0.05


def test_commands_and_requests_choose_by_name(base, lora, llm):
    expected = llm.generate([1, 2, 3], lora="all", **GREEDY).tokens
    command = [*TARE, "run", base, "1 2 3", "--ids", "--json", "--temperature=0", "--max-tokens=12"]
    command += ["--device=cpu", "--lora", f"x={lora['all']}"]
    assert json.loads(output_of(*command))["tokens"] == expected
    ranks = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    assert json.loads(output_of(*ranks, *command))["tokens"][:4] == expected[:4]
    assert "NAME=PATH" in run(*TARE, "run", base, "1", "--lora", lora["all"]).stderr
    with serving(llm) as client:
        assert [card.id for card in client.models.list()] == ["m", *sorted(lora)]
        reply = client.completions.create(
            model="all", prompt=[1, 2, 3], max_tokens=12, temperature=0
        )
        assert (reply.model, reply.choices[0].token_ids) == ("all", expected)
    with pytest.raises(tare.TareError, match=r"no adapter .nope.: the model was loaded with all, "):
        llm.generate([1], lora="nope")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora is true"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "trained biases"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"init_lora_weights": "pissa"}, "changes the base's weights"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
    ],
)
def test_other_features_are_refused_by_name(tmp_path, base, lora, change, cause):
    folder = shutil.copytree(lora["usual"], tmp_path / "adapter")
    update_json(folder / "adapter_config.json", **change)
    with pytest.raises(tare.TareError, match=cause):
        tare.LLM(base, lora={"a": folder})


@pytest.mark.parametrize(
    "change", [{"hidden_size": 80}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}]
)
def test_an_adapter_for_another_base_is_refused(tmp_path, lora, change):
    write_checkpoint(tmp_path / "other", {"model_type": "llama", **SIZES, "head_dim": 64, **change})
    with pytest.raises(tare.TareError, match=r"usual.* for another base"):
        tare.LLM(tmp_path / "other", lora={"a": lora["usual"]})


def test_an_adapted_embedding_is_refused(tmp_path, base):
    write_adapter(base, tmp_path / "a", target_modules=["embed_tokens"])
    with pytest.raises(tare.TareError, match="lora_embedding_A"):
        tare.LLM(base, lora={"a": tmp_path / "a"})

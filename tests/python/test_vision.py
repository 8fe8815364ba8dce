"""Vision towers beside transformers, and images in the engine."""

import functools
import json
import os
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from random_checkpoints import relative_error
from safetensors.torch import load_file, save_file
from support import TARE, convert, on_emulator, output_of, pack, update_json, user
from test_families import TOLERANCE
from vision_models import CASES, IMAGE, asking, picture, preprocess, reference_logits, write_model

import tare
from tare import TareError, _native, hub
from tare.text.images import ImagePrompt, Pixels

PICTURES = [picture(83, 45), picture(17, 29, seed=1)]
MESSAGES = asking(
    "Here is a text that fills over a page:", PICTURES[0], "and", PICTURES[1], "Well?"
)
SAMPLED = {"temperature": 1, "seed": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 20}
# One of each way in which a decoder takes an image.
KINDS = ["smolvlm", "gemma3", "qwen3-vl", "qwen3.5", "gemma4-spans"]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(case, dtype=torch.float32):
        write_model(folder := tmp_path_factory.mktemp(case), case, dtype)
        return folder

    return make


def load(folder, **options):
    return tare.LLM(folder, **{"device": "cpu", "threads": 1, **options})


def scored(completion):
    return completion.tokens, completion.logprobs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_in_the_prompt_and_in_decoding(checkpoint, case, dtype):
    llm = load(folder := checkpoint(case, dtype))
    prompt, found = llm.chat_format.encode(MESSAGES), llm.logits(MESSAGES)
    answer = llm.chat(MESSAGES, **SAMPLED, logit_bias={IMAGE: -np.inf})
    expected = reference_logits(folder, case, [*prompt, *answer.tokens[:-1]], PICTURES)
    assert (llm.info.notes, prompt[-len(found) - 1]) == ([], IMAGE)
    assert relative_error(found, expected[: len(prompt)][-len(found) :]) < TOLERANCE[dtype]
    likeliest = [each.alternatives for each in answer.logprobs]
    ids = torch.tensor([[*each] for each in likeliest])
    decoded = expected[len(prompt) - 1 :].log_softmax(-1).gather(-1, ids)
    assert relative_error([[*each.values()] for each in likeliest], decoded) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("case", "dtype", "options"),
    [
        *((case, torch.float32, {}) for case in CASES),
        *((case, torch.bfloat16, {}) for case in ("gemma3", "qwen3-vl", "gemma4-clipped")),
        ("gemma3", torch.bfloat16, {"deterministic": True}),
    ],
)
def test_logits_match_transformers_on_the_emulator(checkpoint, case, dtype, options):
    if case in ("gemma4-clipped", "gemma4-spans") and "TARE_LARGE_TESTS" not in os.environ:
        pytest.skip("a tower over 630 patches takes the emulator most of a minute")
    folder, messages = checkpoint(case, dtype), asking("Look:", PICTURES[1], "Well?")
    found = on_emulator(folder, options, f"llm.logits({messages!r})")
    prompt = load(folder).chat_format.encode(messages)
    expected, rounded = (
        reference_logits(folder, case, prompt, PICTURES[1:], each)[-len(found) :]
        for each in (torch.float32, dtype)
    )
    # A GPU rounds activations to the model's type, as transformers does at other points.
    error, limit = relative_error(found, expected), relative_error(rounded, expected)
    print(f"relative error {error:.2e}, and transformers' own {limit:.2e}")
    assert error < max(1.5 * limit, TOLERANCE[torch.float32])


@pytest.mark.parametrize("case", ["smolvlm", "smolvlm-whole", "qwen3-vl", "gemma4-spans"])
def test_pictures_of_any_proportions_get_the_sizes_that_transformers_gives(checkpoint, case):
    form = load(checkpoint(case)).chat_format
    for size in [(1, 1), (2, 199), (301, 2), (38, 38), (77, 75), (39, 120), (500, 333), (60, 20)]:
        pixels = form.encode(asking(shown := picture(*size))).images
        theirs = preprocess(case, [shown])
        if "smolvlm" in case:
            expected = [tile.shape[:0:-1] for tile in theirs["pixel_values"][0]]
        elif case == "qwen3-vl":
            expected = [tuple(4 * theirs["image_grid_thw"][0].flip(0)[:2])]
        else:
            expected = [tuple(2 * (theirs["image_position_ids"][0].amax(0) + 1))]
        assert [(each.width, each.height) for each in pixels] == expected, size


@pytest.mark.parametrize(
    ("case", "spelled"),
    [
        ("gemma3", "\n\n<boi>#<eoi>\n\n"),
        ("qwen3-vl", "<boi>#<eoi>"),
        ("gemma4-spans", "<boi>#<eoi>"),
    ],
)
def test_an_image_stands_where_its_part_does_and_no_text_can_spell_one(checkpoint, case, spelled):
    llm = load(checkpoint(case))
    prompt = llm.chat_format.encode(asking("a", "b", PICTURES[0], "<boi>", PICTURES[1]))
    text = re.sub("(<image>)+", "#", llm.tokenizer.decode(prompt))
    assert text == f"<turn>user:a\nb{spelled}<boi>{spelled}<end><turn>assistant:"
    assert prompt.count(llm.tokenizer.encode("<boi>")[0]) == 2


@pytest.mark.parametrize("case", KINDS)
def test_answers_do_not_depend_on_batching_chunks_threads_drafts_or_the_cache(checkpoint, case):
    folder = checkpoint(case, torch.bfloat16)
    talks = [MESSAGES, asking(PICTURES[0], "What?"), [user("No picture.")], MESSAGES]
    talks += [asking("x" * length, picture(40, 40, length), "So?") for length in (1, 20, 70)]
    plain = load(folder, prefix_cache=False, draft="none", weights="dense")
    expected = [scored(plain.chat(talk, **SAMPLED)) for talk in talks]
    for options in [{"step_tokens": 5}, {"step_tokens": 60, "threads": 2}, {"draft": "self"}]:
        llm = load(folder, **options)
        for _ in range(2):
            answers = llm.chat(talks, **SAMPLED)
            assert list(map(scored, answers)) == expected, options
        assert answers[0].cached_tokens > answers[0].prompt_tokens - 64


@pytest.mark.parametrize("case", KINDS)
def test_preempted_requests_keep_their_images(checkpoint, case):
    folder, options = checkpoint(case), SAMPLED | {"max_tokens": 150}
    talks = [asking(picture(30, 30, seed), "What?") for seed in range(8)]
    roomy = load(folder, prefix_cache=False)
    expected = roomy.chat(talks, **options)
    # A recurrent model needs room for several states, or only one request would run.
    context, contexts = {"qwen3.5": (200, 2.6), "gemma4-spans": (512, 1)}.get(case, (1024, 1))
    kv_bytes = int(contexts * context * load(folder, max_context=context).kv_bytes_per_token)
    llm = load(folder, max_context=context, kv_bytes=kv_bytes, step_tokens=16)
    assert list(map(scored, llm.chat(talks, **options))) == list(map(scored, expected))
    assert llm.engine.stats().preemptions > 0


@pytest.mark.parametrize("case", ["smolvlm-whole", "gemma3", "qwen3-vl"])
def test_the_prefix_cache_tells_images_apart_by_their_pixels(checkpoint, case):
    llm, fresh = load(checkpoint(case)), load(checkpoint(case), prefix_cache=False)
    first = picture(56, 56)
    other = first.copy()
    other.paste((0, 0, 0), (53, 53, 56, 56))

    def cached(image, question, **options):
        talk = asking("x" * 40, image, question * 40)
        answer = llm.chat(talk, **SAMPLED, **options)
        assert scored(answer) == scored(fresh.chat(talk, **SAMPLED))
        return answer.cached_tokens

    assert cached(first, "a") == 0
    assert cached(first.copy(), "b") >= 64
    assert cached(other, "a") == 32
    assert cached(first, "a", cache_salt="another") == 0


def test_the_engine_refuses_images_that_do_not_fit_their_prompt(checkpoint, ids_folder):
    qwen, gemma = load(checkpoint("qwen3-vl")), load(checkpoint("gemma3"))
    two, square = Pixels(16, 8, bytes(384)), Pixels(56, 56, bytes(9408))
    span = [1, *[IMAGE] * 49]
    for llm, tokens, images, options, message in [
        (qwen, [IMAGE, 1, IMAGE], [two], {}, "image 0 needs 2 of the image token"),
        (qwen, [IMAGE] * 3, [two], {}, "belongs to no image"),
        (qwen, [IMAGE], [], {}, "belongs to no image"),
        (qwen, [IMAGE], [Pixels(9, 8, bytes(216))], {}, "multiples of 8"),
        (qwen, [IMAGE], [Pixels(-8, -8, bytes(192))], {}, "multiples of 8"),
        (qwen, [IMAGE], [Pixels(8, 8, bytes(64))], {}, "has 64 bytes"),
        (gemma, [IMAGE], [two], {}, "sides of 56"),
        (gemma, span, [square], {}, "text must follow"),
        (gemma, [*span, 1], [square], {"prompt_logprobs": 0}, "only that text has logits"),
        (load(checkpoint("gemma3"), kv="int4"), [*span, 1], [square], {}, "exact KV cache"),
        (load(checkpoint("gemma4-spans")), [1], [Pixels(6, 426, bytes(7668))], {}, "at most 70"),
        (load(ids_folder), [1], [two], {}, "takes no images"),
    ]:
        with pytest.raises(TareError, match=message):
            llm.submit(ImagePrompt(tokens, images), options, _native.Notifier())


def test_what_knows_only_tokens_refuses_images(checkpoint, tmp_path):
    llm = load(checkpoint("qwen3-vl"))
    with pytest.raises(TareError, match="a saved prefix cannot hold images"):
        llm.save_prefix(MESSAGES, tmp_path / "prefix")
    with pytest.raises(TareError, match="cuts cannot hold images"):
        llm.chat(MESSAGES, truncate_prompt_tokens=20)
    expected = llm.chat(MESSAGES, **SAMPLED)
    assert llm.chat(MESSAGES, **SAMPLED, truncate_prompt_tokens=-1).tokens == expected.tokens
    later = {"messages": [*MESSAGES, user(["So: ", {"answer": "first"}])]}
    calls = {"first": {"messages": MESSAGES, **SAMPLED}}
    assert llm.chain(calls)["first"].tokens == expected.tokens
    with pytest.raises(TareError, match="answers in it cannot hold images"):
        llm.chain(calls | {"later": later})


def test_a_lossy_cache_takes_images_whose_tokens_are_causal(checkpoint):
    folder = checkpoint("qwen3-vl")
    found = load(folder, kv="fp8").logits(MESSAGES)
    assert 0 < relative_error(found, torch.tensor(load(folder).logits(MESSAGES))) < 0.1


def test_the_tower_is_read_for_the_first_image_and_its_failure_stops_no_other(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3-vl"), tmp_path / "model")
    llm = load(folder)
    expected = llm.chat([user("Hi")], **SAMPLED).tokens
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(TareError, match="the vision tower"):
        llm.chat(MESSAGES, **SAMPLED)
    assert llm.chat([user("Hi")], **SAMPLED).tokens == expected


def test_a_tower_that_cannot_run_leaves_the_text_model_and_says_why(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gemma3"), tmp_path / "model")
    update_json(folder / "preprocessor_config.json", image_std=[0, 1, 1])
    with (
        pytest.warns(UserWarning, match="multimodal"),
        pytest.warns(UserWarning, match="image_std"),
    ):
        llm = load(folder)
    assert np.array_equal(llm.logits("Hi there"), load(checkpoint("gemma3")).logits("Hi there"))
    with pytest.raises(TareError, match="only text is supported"):
        llm.chat(MESSAGES)


def test_an_adapter_takes_images_unless_it_changes_the_tower(checkpoint, tmp_path):
    folder = checkpoint("smolvlm")
    targets = {"text": "text_model.layers.0", "tower": "vision_model.encoder.layers.0"}
    for name, layer in targets.items():
        module = f"model.{layer}.self_attn.q_proj"
        rows, columns = load_file(folder / "model.safetensors")[f"{module}.weight"].shape
        factors = {"A": torch.full((2, columns), 0.1), "B": torch.full((rows, 2), 0.1)}
        (tmp_path / name).mkdir()
        save_file(
            {f"base_model.model.{module}.lora_{key}.weight": each for key, each in factors.items()},
            tmp_path / name / "adapter_model.safetensors",
        )
        settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [module]}
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(settings))
    llm = load(folder, lora={name: tmp_path / name for name in targets})
    assert not np.array_equal(llm.logits(MESSAGES, lora="text"), llm.logits(MESSAGES))
    with pytest.raises(TareError, match="changes the vision tower"):
        llm.chat(MESSAGES, lora="tower")


def test_archives_and_converted_models_keep_their_tower(checkpoint, tmp_path):
    folder = checkpoint("gemma3", torch.bfloat16)
    expected = load(folder).logits(MESSAGES)
    pack(folder, tmp_path / "packed")
    assert np.array_equal(load(tmp_path / "packed").logits(MESSAGES), expected)
    convert(folder, tmp_path / "int8")
    assert relative_error(load(tmp_path / "int8").logits(MESSAGES), torch.tensor(expected)) < 0.1


def test_smolvlm_has_the_prompt_of_transformers_and_describes_a_picture(tmp_path):
    folder, question = hub.resolve(SMOLVLM), "What is in this picture?"
    drawing = Image.new("RGB", (301, 173), "white")
    ImageDraw.Draw(drawing).ellipse((90, 26, 210, 146), "red")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    parts = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([user(parts)], add_generation_prompt=True)
    expected = processor(text=text, images=[drawing], return_tensors="np")
    prompt = load(folder).chat_format.encode(asking(drawing, question))
    assert prompt == expected["input_ids"][0].tolist()
    tiles = [np.frombuffer(each.rgb, np.uint8).reshape(512, 512, 3) for each in prompt.images]
    levels = np.array(tiles).transpose(0, 3, 1, 2) / 127.5 - 1
    assert np.allclose(levels, expected["pixel_values"][0], atol=1e-6)

    # One tile, in place of thirteen.
    small = shutil.copytree(folder, tmp_path / "model", copy_function=os.symlink)
    (small / "preprocessor_config.json").unlink()
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    update_json(small / "preprocessor_config.json", **settings | {"do_image_splitting": False})
    drawing.save(tmp_path / "circle.png")
    flags = ["--image", tmp_path / "circle.png", "--device=cpu", "--max-tokens=16"]
    assert "red circle" in output_of(*TARE, "run", small, question, *flags).lower()

"""tare eval and LLM.evaluate."""

import json
import math
import shutil
import signal
import threading
import time

import pytest
import torch
from random_checkpoints import SIZES, load_reference, logits_of, write_checkpoint
from support import TARE, output_of, run, update_json
from transformers import PreTrainedTokenizerFast

import tare
from tare.text.corpus import read_corpus

TEXT = (
    "The harbour froze early that year, and the ferry stayed at its mooring until March.\n"
    "People who had business on the island walked across, pulling their goods on sledges.\n\n"
    "A café opened on the ice, halfway over. It sold coffee, and did well.\n"
)


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def test_perplexity_of_the_real_model_is_that_of_transformers(real_folder, real_llm):
    ids = torch.tensor([real_llm.tokenizer.encode(TEXT)])
    with torch.no_grad():
        expected = math.exp(load_reference(real_folder)(ids, labels=ids).loss)
    quality = real_llm.evaluate(TEXT)
    assert quality.perplexity == pytest.approx(expected, rel=5e-3)
    assert (quality.tokens, quality.context, quality.kl) == (ids.numel() - 1, 512, None)


def test_every_figure_is_that_of_transformers(tmp_path, pieces_folder, text_file):
    config = SIZES | {"model_type": "llama", "vocab_size": 320}
    for name, theta in {"model": 3000.0, "reference": 10000.0}.items():
        write_checkpoint(tmp_path / name, config | {"rope_theta": theta})
        shutil.copytree(pieces_folder, tmp_path / name, dirs_exist_ok=True)

    tokenizer = PreTrainedTokenizerFast.from_pretrained(pieces_folder)
    bos, *ids = tokenizer.encode(TEXT)
    windows = [[bos, *ids[first : first + 49]] for first in range(0, len(ids), 49)]
    targets = torch.tensor([token for window in windows for token in window[3:]])
    q, p = (
        torch.cat([logits_of(model, window)[2:-1] for window in windows]).log_softmax(-1)
        for model in map(load_reference, [tmp_path / "model", tmp_path / "reference"])
    )
    kl = (p.exp() * (p - q)).sum(-1)
    expected = {
        "tokens": len(targets),
        "perplexity": torch.nn.functional.nll_loss(q, targets).exp(),
        "reference_perplexity": torch.nn.functional.nll_loss(p, targets).exp(),
        "kl": kl.mean(),
        "kl_error": kl.std() / len(kl) ** 0.5,
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).float().mean(),
    }
    assert 0 < expected["top1_agreement"] < 1

    flags = ["--against", tmp_path / "reference", "--context", 50, "--unscored", 3, "--json"]
    flags += ["--text", text_file, "--device", "cpu"]
    found = json.loads(output_of(*TARE, "eval", tmp_path / "model", *flags))
    for key, value in expected.items():
        assert found[key] == pytest.approx(float(value), rel=1e-3), key


def test_lossless_weights_do_not_diverge_from_dense_ones(text_folder, text_file):
    flags = ["--text", text_file, "--against-weights", "dense", "--max-tokens", 40]
    table = output_of(*TARE, "eval", text_folder, *flags, "--device", "cpu")
    assert "40 tokens, in windows of 256" in table
    assert " 0 +/- 0 nats" in table
    assert "100.00%" in table


def test_a_bom_and_other_line_ends_change_nothing(text_file):
    for newline in ("\r\n", "\r"):
        text_file.write_text(TEXT, encoding="utf-8-sig", newline=newline)
        assert read_corpus(text_file) == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no text"),
        (b"\xef\xbb\xbf \r\n", "has no text"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_file_that_is_not_text_is_refused(text_file, content, cause):
    text_file.write_bytes(content)
    with pytest.raises(tare.TareError, match=f"text.txt: {cause}"):
        read_corpus(text_file)


def test_too_short_a_text_gets_one_line(chat_folder, text_file):
    text_file.write_text("The")
    result = run(*TARE, "eval", chat_folder, "--text", text_file)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert "too short" in line


def test_bad_arguments_name_their_cause(text_folder):
    llm = tare.LLM(text_folder, device="cpu")
    for text, options, cause in [
        ("", {}, "too short"),
        ([1], {}, "too short"),
        ([1, 512], {}, "token id 512"),
        ([1, 2.5], {}, "a string or token ids"),
        ("a" * 9_000_000, {}, "over 8,388,608 characters"),
        (TEXT, {"context": 257}, "context must be from 2 to 256"),
        (TEXT, {"context": 8, "unscored": 8}, "unscored must be from 1 to 7"),
        (TEXT, {"max_tokens": -1}, "max_tokens"),
        (TEXT, {"against": str(text_folder)}, "must be a tare.LLM"),
    ]:
        with pytest.raises(tare.TareError, match=cause):
            llm.evaluate(text, **options)
    assert llm.evaluate(TEXT * 40_000, max_tokens=9) == llm.evaluate(TEXT, max_tokens=9)


def test_models_must_share_their_tokens(text_folder, chat_folder):
    llm = tare.LLM(text_folder, device="cpu")
    with pytest.raises(tare.TareError, match="vocabularies have 512 and 49160"):
        llm.evaluate([1, 2, 3], against=tare.LLM(chat_folder, device="cpu"))

    path = text_folder / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    vocabulary = model["vocab"]
    assert "q" not in TEXT
    assert "j" not in TEXT
    vocabulary["q"], vocabulary["j"] = vocabulary["j"], vocabulary["q"]
    for change in ({"vocab": vocabulary}, {"merges": []}):
        update_json(path, model=model | change)
        with pytest.raises(tare.TareError, match="tokenizers differ"):
            llm.evaluate(TEXT, against=tare.LLM(text_folder, device="cpu"))
        vocabulary["q"], vocabulary["j"] = vocabulary["j"], vocabulary["q"]


def test_ctrl_c_stops_the_work(ids_folder):
    llm = tare.LLM(ids_folder, device="cpu")
    tokens = list(range(500)) * 2000

    def interrupt():
        while llm.engine.stats().steps == 0:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        llm.evaluate(tokens)
    assert llm.engine.stats().prompt_tokens < len(tokens) / 2
    assert llm.evaluate(tokens, max_tokens=10).tokens == 9

"""all-MiniLM-L6-v2 in F32, from text to vectors, beside sentence-transformers and ONNX Runtime.

Both peers sort the texts by length, and get the best of several batch sizes.
"""

import base64
import json
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
import torch
from harness import Rows, figure, main, ratio, take_turns, timed
from harness.inputs import text_file
from harness.processes import THREADS
from huggingface_hub import hf_hub_download
from launch import tare_server
from sentence_transformers import SentenceTransformer

import tare

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Embed = Callable[[list[str]], np.ndarray]


def speed(
    *, texts: int = 128, rounds: int = 3, batches: Sequence[int] = (8, 32), text: Path | None = None
) -> Rows:
    """Passages of 3 to 150 words, and then one of 8 words at a time."""
    words, draw = text_file(text).read_text().split(), random.Random(0)

    def passage(length: int) -> str:
        start = draw.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    mixed, short = (
        [passage(draw.randint(3, 150)) for _ in range(texts)],
        [passage(8) for _ in range(30)],
    )
    llm, reference = tare.LLM(MODEL, device="cpu"), SentenceTransformer(MODEL, device="cpu")
    torch.set_num_threads(THREADS)
    runtime = _onnx_runtime(llm.folder)
    with tare_server(MODEL, "--device=cpu") as (url, _):
        embedders: dict[str, Embed] = {
            "Tare": partial(llm.embed, truncate=True),
            "Tare over HTTP": partial(_served, url),
        }
        for size in batches:
            embedders[f"sentence-transformers, batches of {size}"] = partial(
                reference.encode, batch_size=size
            )
            embedders[f"ONNX Runtime, batches of {size}"] = partial(runtime, size)
        expected = reference.encode(mixed[:8])
        errors = {
            name: np.abs(embed(mixed[:8]) - expected).max() for name, embed in embedders.items()
        }
        found = take_turns(
            {name: partial(_measure, embed, mixed, short) for name, embed in embedders.items()},
            rounds,
        )
    for name, samples in found.items():
        yield {
            "Program": name,
            "Texts/s": figure(samples["rate"], spread=True),
            "Tare's speed": ratio(found["Tare"]["rate"], samples["rate"]),
            "One short text, ms": figure(samples["ms"], ".2f"),
            "Largest error": figure(float(errors[name]), ".0e"),
        }


def _measure(embed: Embed, mixed: list[str], short: list[str]) -> dict[str, float]:
    time.sleep(0.3)  # The last contender's threads spin for a while.
    rate = len(mixed) / timed(embed, mixed)[0]
    return {"rate": rate, "ms": 1000 * statistics.median(timed(embed, [one])[0] for one in short)}


def _onnx_runtime(folder: Path) -> Callable[[int, list[str]], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.no_padding()

    def embed(size: int, texts: list[str]) -> np.ndarray:
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, rows = np.argsort(list(map(len, ids))), np.empty((len(ids), 384), np.float32)
        for batch in np.array_split(order, range(size, len(ids), size)):
            padded = np.array([ids[i] + [0] * (len(ids[batch[-1]]) - len(ids[i])) for i in batch])
            mask = (padded > 0).astype(np.int64)
            [states] = session.run(
                None, {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
            )
            rows[batch] = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    return embed


def _served(url: str, texts: list[str]) -> np.ndarray:
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        body = {"input": texts, "truncate": True, "encoding_format": "base64"}
        connection.request("POST", "/v1/embeddings", json.dumps(body))
        data = json.load(connection.getresponse())["data"]
    return np.array(
        [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in data]
    )


if __name__ == "__main__":
    main(speed)

"""SmolVLM, from a JPEG's bytes to the first token and then in decoding, beside transformers.

Each program has the checkpoint's own preprocessing, and nothing cached.
"""

import base64
import io
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import transformers
from harness import Rows, figure, main, ratio, take_turns
from harness.processes import THREADS
from PIL import Image

import tare

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "Describe this picture."}
#: From a file and a number of tokens, to the prompt's length and the time of each token.
Answer = Callable[[bytes, int], tuple[int, list[float]]]


def speed(
    model: str = MODEL,
    *,
    width: int = 1024,
    height: int = 768,
    tokens: int = 32,
    rounds: int = 3,
    dtypes: Sequence[str] = ("float32", "bfloat16"),
) -> Rows:
    """The picture's proportions decide its tiles: 13 for 4 x 3, and 5 for 4 x 1."""
    noise = np.random.default_rng(0).integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    Image.fromarray(noise).resize((width, height)).save(file := io.BytesIO(), "JPEG")
    llm = tare.LLM(model, device="cpu", prefix_cache=False, draft="none")
    torch.set_num_threads(THREADS)
    answers: dict[str, Answer] = {"Tare": partial(_tare, llm)}
    for dtype in dtypes:
        answers[f"transformers, {dtype}"] = _transformers(llm, getattr(torch, dtype))
    found = take_turns(
        {name: partial(_measure, each, file.getvalue(), tokens) for name, each in answers.items()},
        rounds,
    )
    for name, samples in found.items():
        yield {
            "Program": name,
            "Prompt tokens": int(samples["prompt"][0]),
            "First token, s": figure(samples["first"], ".2f", spread=True),
            "Tare's time": ratio(found["Tare"]["first"], samples["first"]),
            "Decoding, tokens/s": figure(samples["rate"]),
            "Tare's speed": ratio(found["Tare"]["rate"], samples["rate"]),
        }


def _measure(answer: Answer, file: bytes, tokens: int) -> dict[str, float]:
    time.sleep(0.3)  # The last contender's threads spin for a while.
    start = time.perf_counter()
    prompt, times = answer(file, tokens)
    rate = (len(times) - 1) / (times[-1] - times[0])
    return {"prompt": prompt, "first": times[0] - start, "rate": rate}


def _tare(llm: tare.LLM, file: bytes, tokens: int) -> tuple[int, list[float]]:
    url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": url}, QUESTION]}]
    times = []
    for piece in llm.stream(messages, max_tokens=tokens, ignore_eos=True, temperature=0):
        times += [time.perf_counter()] * len(piece.tokens)
    return piece.output.usage.prompt_tokens, times


def _transformers(llm: tare.LLM, dtype: torch.dtype) -> Answer:
    processor = transformers.AutoProcessor.from_pretrained(llm.folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(llm.folder, dtype=dtype)
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]

    def answer(file: bytes, tokens: int) -> tuple[int, list[float]]:
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        times = []

        def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
        model.generate(**inputs, **options, logits_processor=[note])
        return inputs["input_ids"].shape[1], times

    return answer


if __name__ == "__main__":
    main(speed)

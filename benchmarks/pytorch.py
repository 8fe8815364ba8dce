"""A transformers model beside its own copy after tare.torch.compress."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch
from dense_peer import LLAMA_8B
from harness import Row, Rows, figure, main, ratio, take_turns, timed
from harness.inputs import MODEL
from harness.ranks import relative_error
from torch import Tensor
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedModel, StaticCache

import tare.torch

#: It returns its logits, or a gradient.
Step = Callable[[], Tensor]

PROMPT_TOKENS = 128


def compare(title: str, steps: Sequence[Step], rounds: int, repeats: int = 1) -> Row:
    """The dense step and the packed one take turns."""
    logits = [step().clone() for step in steps]
    wait = torch.cuda.synchronize if logits[0].is_cuda else lambda: None

    def repeat(step: Step) -> None:
        for _ in range(repeats):
            step()
        wait()

    def once(step: Step) -> dict[str, float]:
        return {"ms": 1e3 * timed(repeat, step)[0] / repeats}

    wait()
    found = take_turns({step: partial(once, step) for step in steps}, rounds)
    dense, packed = (samples["ms"] for samples in found.values())
    return {
        "Step": title,
        "Dense, ms": figure(dense, ",.2f"),
        "Compressed": figure(packed, ",.2f"),
        "Speed-up": ratio(dense, packed),
        "Results differ by": figure(relative_error(logits[1], logits[0]), ".1%"),
    }


def with_packed_copy(dense: PreTrainedModel) -> tuple[list[PreTrainedModel], Row]:
    packed = copy.deepcopy(dense)
    seconds, report = timed(tare.torch.compress, packed)
    return [dense, packed], {
        "Parameters, MB: dense": figure(report.original_bytes / 1e6),
        "Compressed": figure(report.held_bytes / 1e6),
        "Share": figure(report.held_bytes / report.original_bytes, ".1%"),
        "Seconds to compress": figure(seconds),
    }


def tokens(model: PreTrainedModel, count: int) -> Tensor:
    return (torch.arange(count, device=model.device)[None] * 37 + 500) % model.config.vocab_size


def prefill(model: PreTrainedModel, count: int) -> Step:
    ids = tokens(model, count)
    return lambda: model(ids, use_cache=False, logits_to_keep=1).logits


def backward(model: PreTrainedModel, count: int) -> Step:
    """Through the frozen model to its input, as when adapters are trained."""
    with torch.enable_grad():
        x = model.requires_grad_(False).get_input_embeddings()(tokens(model, count))
        logits = model(inputs_embeds=x.requires_grad_(), use_cache=False).logits
    seed = logits.softmax(-1)
    return lambda: torch.autograd.grad(logits, x, seed, retain_graph=True)[0]


def eager_decoding(model: PreTrainedModel) -> Step:
    cache = model(tokens(model, PROMPT_TOKENS), logits_to_keep=1).past_key_values
    token = tokens(model, 1)
    return lambda: model(token, past_key_values=cache).logits


def static_decoding(model: PreTrainedModel) -> Step:
    """Each step takes a slot of a static cache, of which PROMPT_TOKENS are free."""
    cache = StaticCache(config=model.config, max_cache_len=2 * PROMPT_TOKENS)
    model(tokens(model, PROMPT_TOKENS), past_key_values=cache, logits_to_keep=1)
    token = tokens(model, 1)
    mask = torch.arange(2 * PROMPT_TOKENS, device=model.device) <= PROMPT_TOKENS
    options = {"attention_mask": mask.view(1, 1, 1, -1), "past_key_values": cache}
    options["position_ids"] = torch.full_like(token, PROMPT_TOKENS)
    return lambda: model(token, **options).logits


def as_cuda_graph(step: Step) -> Step:
    for _ in range(3):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay(_keep_alive: Step = step) -> Tensor:
        graph.replay()
        return logits

    return replay


def cpu(
    model: str = MODEL, *, prompt_tokens: int = 128, backward_tokens: int = 16, rounds: int = 5
) -> Rows:
    """Eager decoding, prefill and a backward pass in BF16. `gpt2` has random weights."""
    if model == "gpt2":
        dense = AutoModelForCausalLM.from_config(GPT2Config(), dtype=torch.bfloat16).eval()
    else:
        dense = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    models, row = with_packed_copy(dense)
    yield row
    yield compare("Decoding a token", [eager_decoding(each) for each in models], rounds, 4)
    steps = [prefill(each, prompt_tokens) for each in models]
    yield compare(f"Prefill of {prompt_tokens} tokens", steps, rounds)
    steps = [backward(each, backward_tokens) for each in models]
    yield compare(f"Backward pass of {backward_tokens} tokens", steps, rounds)


def cuda(*, layers: int = 32) -> Rows:
    """Llama 8B's shape with random weights, eagerly and in CUDA graphs with a static cache."""
    config = LlamaConfig(**LLAMA_8B | {"num_hidden_layers": layers}, max_position_embeddings=8192)
    with torch.device("cuda"):
        dense = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    before = torch.cuda.memory_allocated()
    models, row = with_packed_copy(dense)
    yield row | {"Allocated, of dense": figure(torch.cuda.memory_allocated() / before - 1, ".1%")}
    yield compare("Prefill of 4,096 tokens", [prefill(each, 4096) for each in models], rounds=5)
    yield compare("Decoding a token, eager", [eager_decoding(each) for each in models], 5, 4)
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    for title, wrap in {"uncompiled": lambda step: step, "compiled": compiled}.items():
        steps = [as_cuda_graph(wrap(static_decoding(each))) for each in models]
        yield compare(f"Decoding a token, CUDA graph, {title}", steps, rounds=7, repeats=16)


if __name__ == "__main__":
    with torch.no_grad():
        main(cpu, cuda)

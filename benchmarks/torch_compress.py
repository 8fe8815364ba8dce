"""A transformers model beside its own copy after tare.torch.compress.

python benchmarks/torch_compress.py cpu [MODEL]     eager decoding, and a prompt, on a real model
python benchmarks/torch_compress.py cuda [LAYERS]   Llama-8B's shape, with random weights
"""

import argparse
import copy
import inspect
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import tare

PROMPT_TOKENS = 128
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def say(text):
    print(text, flush=True)


def with_packed_copy(dense):
    packed = copy.deepcopy(dense)
    start = time.perf_counter()
    report = tare.torch.compress(packed)
    say(f"{report}\npacked in {time.perf_counter() - start:.1f} s")
    return dense, packed


def compare(title, steps, rounds, repeats=1):
    """The dense step and the packed one take turns. Each returns its logits."""
    dense, packed = (step().float() for step in steps)
    difference = torch.linalg.norm(packed - dense) / torch.linalg.norm(dense)
    wait = torch.cuda.synchronize if dense.is_cuda else lambda: None
    seconds = [], []
    for _ in range(rounds):
        for step, times in zip(steps, seconds, strict=True):
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            wait()
            times.append((time.perf_counter() - start) / repeats)
    before, after = (1e3 * statistics.median(times) for times in seconds)
    say(
        f"{title}: dense {before:.2f} ms, packed {after:.2f} ms, {before / after:.2f}x; "
        f"logits differ by {difference:.1%}"
    )


def tokens(model, count):
    return (torch.arange(count, device=model.device)[None] * 37 + 500) % model.config.vocab_size


def prompt_step(model, count):
    ids = tokens(model, count)
    return lambda: model(ids, use_cache=False, logits_to_keep=1).logits


def eager_decoding(model):
    cache = model(tokens(model, PROMPT_TOKENS), logits_to_keep=1).past_key_values
    token = tokens(model, 1)
    return lambda: model(token, past_key_values=cache).logits


def static_inputs(model):
    """A token, its position, its mask, and a static cache that holds a prompt."""
    cache = StaticCache(config=model.config, max_cache_len=2 * PROMPT_TOKENS)
    model(tokens(model, PROMPT_TOKENS), past_key_values=cache, logits_to_keep=1)
    token = tokens(model, 1)
    mask = torch.arange(2 * PROMPT_TOKENS, device=model.device) <= PROMPT_TOKENS
    return token, torch.full_like(token, PROMPT_TOKENS), mask.view(1, 1, 1, -1), cache


def static_decoding(model):
    """Each step takes a slot of the cache, of which PROMPT_TOKENS are free."""
    token, position, mask, cache = static_inputs(model)
    options = {"attention_mask": mask, "position_ids": position, "past_key_values": cache}
    return lambda: model(token, **options).logits


class LayerCache:
    """One layer's part of a static cache, so that one compiled layer serves for all."""

    def __init__(self, layer, position):
        self.keys, self.values, self.slot = layer.keys.clone(), layer.values.clone(), position[0]

    def update(self, key, value, *_, **__):
        return self.keys.index_copy_(2, self.slot, key), self.values.index_copy_(
            2, self.slot, value
        )


def compiled_decoding(model):
    token, position, mask, cache = static_inputs(model)
    body = model.model
    caches = [LayerCache(layer, position) for layer in cache.layers]
    # The argument's name depends on the version of transformers.
    names = inspect.signature(body.layers[0].forward).parameters
    keyword = "cache" if "cache" in names else "past_key_values"

    @torch.compile(fullgraph=True, dynamic=False)
    def run_layer(layer, x, turns, own):
        return layer(x, attention_mask=mask, position_embeddings=turns, **{keyword: own})

    def step():
        x = body.embed_tokens(token)
        turns = body.rotary_emb(x, position)
        for layer, own in zip(body.layers, caches, strict=True):
            x = run_layer(layer, x, turns, own)
        return model.lm_head(body.norm(x))

    for layer in body.layers:
        layer.self_attn.layer_idx = 0
    return step


def as_cuda_graph(step):
    for _ in range(3):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay(_keep_alive=step):
        graph.replay()
        return logits

    return replay


def on_cpu(name):
    say(f"{name}, {torch.get_num_threads()} threads")
    models = with_packed_copy(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))
    compare("decoding a token", [eager_decoding(each) for each in models], rounds=7, repeats=4)
    compare("128-token step", [prompt_step(each, 128) for each in models], rounds=3)


def on_gpu(layers):
    say(f"Llama-8B's shape with {layers} layers, {torch.cuda.get_device_name()}")
    config = LlamaConfig(**LLAMA_8B, num_hidden_layers=layers)
    with torch.device("cuda"):
        dense = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    before = torch.cuda.memory_allocated()
    models = with_packed_copy(dense)
    say(f"allocated: dense {before:,} bytes, packed {torch.cuda.memory_allocated() - before:,}")
    compare("4,096-token step", [prompt_step(each, 4096) for each in models], rounds=5)
    compare("decoding a token, eager", [eager_decoding(each) for each in models], 5, 4)
    for decoding, title in ((static_decoding, "uncompiled"), (compiled_decoding, "compiled")):
        steps = [as_cuda_graph(decoding(each)) for each in models]
        compare(f"decoding a token, CUDA graph, {title}", steps, rounds=7, repeats=16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    devices = parser.add_subparsers(dest="device", required=True)
    devices.add_parser("cpu").add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    devices.add_parser("cuda").add_argument("layers", nargs="?", type=int, default=32)
    arguments = parser.parse_args()
    say(f"torch {torch.__version__}")
    with torch.no_grad():
        on_cpu(arguments.model) if arguments.device == "cpu" else on_gpu(arguments.layers)

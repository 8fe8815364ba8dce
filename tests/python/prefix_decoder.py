"""A second decoder of KV streams. It follows docs/formats/prefix.md, and uses none of Tare."""

import json
import math
import struct
from types import SimpleNamespace

import numpy as np
from spec_decoder import PIECE, Fields, checksum, chunk, must, plane, u64s

EXACT, FP8, INT4 = range(3)
WIDTHS = 4, 2, 2
MAGIC = b"\x89TAREKV\n"
IGNORED = "bos_token_id", "eos_token_id", "transformers_version", "use_cache"


def canonical(value):
    if value is None or isinstance(value, bool):
        return json.dumps(value).encode()
    if isinstance(value, str):
        return b"s%d:%s" % (len(value.encode()), value.encode())
    if isinstance(value, list):
        return b"[%s]" % b"".join(map(canonical, value))
    if isinstance(value, dict):
        keys = sorted(
            (key for key in value if key[:1] != "_" and key not in IGNORED), key=str.encode
        )
        return b"{%s}" % b"".join(canonical(key) + canonical(value[key]) for key in keys)
    return b"n" + struct.pack(">d", value).hex().encode()


def model_digest(config, tensors, is_rounded=False):
    """`tensors` has the bytes for each name."""
    numbers = [checksum(canonical(config)), int(is_rounded)]
    for name in sorted(tensors, key=str.encode):
        numbers += [checksum(name.encode()), checksum(tensors[name])]
    return checksum(u64s(numbers))


def records(stream):
    must(stream[:8] == MAGIC and int.from_bytes(stream[8:12], "little") in (1, 2))
    fields, previous = Fields(stream[12:]), 0
    while not fields.at_end():
        body = fields.take(fields.number(4))
        previous = checksum(u64s([previous, checksum(body)]))
        must(fields.number(8) == previous)
        yield body


def seal(bodies, version=2):
    """The reverse."""
    stream, previous = MAGIC + version.to_bytes(4, "little"), 0
    for body in bodies:
        previous = checksum(u64s([previous, checksum(body)]))
        stream += len(body).to_bytes(4, "little") + body + u64s([previous])
    return stream


def floats(data, dtype):
    if dtype == 2:
        return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(data, ["<f4", "<f2"][dtype]).astype("<f4")


def read_header(body):
    fields, header = Fields(body), SimpleNamespace(layers=[], states=[])
    header.model, header.codebooks = fields.number(8), fields.number(8)
    for _ in range(fields.number(2)):
        layer = SimpleNamespace()
        layer.format, layer.dtype, layer.heads, layer.size = map(fields.number, (1, 1, 2, 2))
        layer.frequencies = floats(fields.take(4 * fields.number(2)), 0)
        header.layers.append(layer)
    header.profile, header.salt = fields.number(1), fields.take(fields.number(2))
    header.first_page = fields.number(4)
    header.tokens = np.frombuffer(fields.take(4 * fields.number(4)), "<i4").tolist()
    if not fields.at_end():
        must(count := fields.number(2))
        for _ in range(count):
            sizes = list(map(fields.number, (2, 2, 2, 2, 4)))
            header.states.append(SimpleNamespace(matrix_shape=sizes[:3], window_shape=sizes[3:]))
    must(fields.at_end())
    return header


def pieces(size):
    return [min(PIECE, size - at) for at in range(0, size, PIECE)]


def planes(fields, size):
    return np.array([byte for count in pieces(size) for byte in plane(fields, count)], int)


def quantised(fields, layer, is_keys, first, pages):
    channels, tokens, sinks = layer.heads * layer.size, 32 * pages, 0 if first else 4
    exact = floats(fields.take(channels * sinks * WIDTHS[layer.dtype]), layer.dtype)
    step, means = floats(fields.take(4), 0), floats(fields.take(2 * channels), 2)
    kinds, symbols = planes(fields, channels), np.empty((channels, tokens))
    for group in range(4):
        members = kinds % 4 == group
        symbols[members] = planes(fields, members.sum() * tokens).reshape(-1, tokens)
    rows = means[:, None] + (symbols - 128) * (step * 2.0 ** (kinds // 4))[:, None]
    if not is_keys:
        order = layer.size & -layer.size
        signs = [[(-1) ** (i & j).bit_count() for j in range(order)] for i in range(order)]
        rows = np.array(signs) / order**0.5 @ rows.reshape(-1, order, tokens)
    elif len(layer.frequencies):
        angles = layer.frequencies[:, None] * np.arange(32 * first, 32 * first + tokens, dtype="f4")
        a, b = np.split(rows.reshape(layer.heads, layer.size, tokens), 2, axis=1)
        cos, sin = np.cos(angles), np.sin(angles)
        rows = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=1)
    rows = rows.reshape(channels, tokens)
    rows[:, :sinks] = exact.reshape(channels, sinks)
    return rows


def coded_head(fields, layer, is_keys):
    """[element, token], for FP8 and int4."""
    even = layer.size + layer.size % 2
    codes = np.frombuffer(fields.take(even * (32 if layer.format == FP8 else 16)), "u1").astype(int)
    if layer.format == FP8:
        levels = (-1.0) ** (codes >> 7) * 2.0 ** ((codes >> 3 & 15) - 15) * (1 + (codes & 7) / 8)
    else:
        levels = (np.stack([codes & 15, codes >> 4], axis=1) ^ 8) - 8
    if not is_keys:
        return (levels.reshape(even, 32) * floats(fields.take(64), 2))[: layer.size]
    zeros = floats(fields.take(2 * even), 2)
    scales = np.frombuffer(fields.take(even), "u1").astype(int)
    scales = 2.0 ** ((scales >> 3) - 16) * (1 + (scales & 7) / 8)
    return (zeros + scales * levels.reshape(32, even)).T[: layer.size]


def plain_form(fields, coding, size):
    if coding == 0:
        return fields.take(size)
    must(coding == 1)
    return b"".join(chunk(fields.take(fields.number(4)), each, b"") for each in pieces(size))


def read_state(fields, state):
    sizes = math.prod(state.matrix_shape), math.prod(state.window_shape)
    values = floats(plain_form(fields, fields.number(1), 4 * sum(sizes)), 0)
    must(fields.at_end())
    state.matrices = values[: sizes[0]].reshape(state.matrix_shape)
    state.window = values[sizes[0] :].reshape(state.window_shape)


def block(fields, layer, is_keys, first, pages):
    """[channel, token]."""
    coding = fields.number(1)
    if coding == 2:
        return quantised(fields, layer, is_keys, first, pages)
    is_exact, even = layer.format == EXACT or first == 0, layer.size + layer.size % 2
    if is_exact:
        head = layer.size * 32 * WIDTHS[layer.dtype]
    else:
        head = even * (32 if layer.format == FP8 else 16) + (3 * even if is_keys else 64)
    plain = plain_form(fields, coding, head * layer.heads * pages)
    if is_exact:
        values = floats(plain, layer.dtype)
    else:
        heads = Fields(plain)
        values = np.array([coded_head(heads, layer, is_keys) for _ in range(pages * layer.heads)])
    return np.concatenate(values.reshape(pages, -1, 32), axis=1)


def decode(stream):
    """The header with any states, and an array [layer, keys or values, channel, token]."""
    bodies = records(stream)
    header = read_header(next(bodies))
    is_exact = all(layer.format == EXACT for layer in header.layers)
    runs, first, end = [], header.first_page, len(header.tokens) // 32
    while first < end:
        pages = min(8 if first or is_exact else 1, end - first)
        runs.append([])
        for layer in header.layers:
            fields = Fields(next(bodies))
            runs[-1].append([block(fields, layer, keys, first, pages) for keys in (True, False)])
            must(fields.at_end())
        first += pages
    for state in header.states if runs else []:
        read_state(Fields(next(bodies)), state)
    must(next(bodies, None) is None)
    return header, np.concatenate(runs, axis=-1)

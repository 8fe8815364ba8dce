"""A second decoder of stored arrays, written from docs/formats/array.md, whose tables it reads."""

import itertools
import math
import re
import struct
from pathlib import Path

import numpy as np
import spec_decoder
import xxhash
from spec_decoder import must

SPEC = (Path(__file__).parents[2] / "docs/formats/array.md").read_text()
TYPES = {"F32": "<f4", "F64": "<f8", "F16": "<f2", "I16": "<i2", "I64": "<i8", "U8": "u1"}
WEIGHTS = {
    (-3, -1, 1, 3): (-1 / 16, 9 / 16, 9 / 16, -1 / 16),
    (-3, -1, 1): (-1 / 8, 3 / 4, 3 / 8, 0),
    (-1, 1, 3): (0, 3 / 8, 3 / 4, -1 / 8),
    (-1, 1): (0, 1 / 2, 1 / 2, 0),
}


def canonical(lengths):
    """From a code's bits, as text, to its number."""
    codes, code, before = {}, -1, 0
    for length, number in sorted((int(d, 16), n) for n, d in enumerate(lengths) if d != "0"):
        code, before = (code + 1) << (length - before), length
        codes[f"{code:0{length}b}"] = number
    assert code == 2**before - 1, "the code is complete"
    return codes


CLASS_CODES, SYMBOL_CODES = (
    {int(row[:2]): canonical("".join(row[3:].split())) for row in re.split(r"\n(?!   )", table)}
    for table in re.findall(r"```\n(.*?)\n```", SPEC, re.DOTALL)
)


class Fields:
    def __init__(self, data):
        self.left = data

    def take(self, count):
        must(count <= len(self.left))
        taken, self.left = self.left[:count], self.left[count:]
        return taken

    def varint(self, most=math.inf):
        number = 0
        for shift in range(0, 56, 7):
            byte = self.take(1)[0]
            number |= byte % 128 << shift
            if byte < 128:
                break
        must(byte < 128 and number <= most)
        return number

    def text(self):
        return self.take(self.varint())


class Bits:
    def __init__(self, data):
        self.text, self.at = "".join(f"{byte:08b}"[::-1] for byte in data), 0

    def number(self, count):
        self.at += count
        must(self.at <= len(self.text))
        return int("0" + self.text[self.at - count : self.at][::-1], 2)

    def coded(self, codes):
        code = ""
        while code not in codes:
            code += str(self.number(1))
        return codes[code]


def unsealed(data):
    must(data[-8:] == struct.pack("<Q", xxhash.xxh3_64_intdigest(data[:-8])))
    return Fields(data[:-8])


def symbol_set(fields, count):
    sizes = [fields.varint(2**18) for _ in range(5)]
    *quarters, control = streams = [Bits(fields.take(size)) for size in sizes]
    symbols, kind = [], 6
    while len(symbols) < count:
        kind = control.coded(CLASS_CODES[kind])
        block = [5] * 32 if kind < 6 else []
        if kind == 0:
            zeros = next(n for n in itertools.count() if control.number(1))
            block *= 2**zeros + control.number(zeros)
        elif kind < 6:
            for _ in range(kind if kind < 3 else kind - 2):
                position = control.number(5)
                block[position] = 4 + 2 * control.number(1) if kind < 3 else control.number(4)
        else:
            digits, base, lowest = [(4, 3, 4), (2, 5, 3), (2, 9, 1), (2, 16, 0)][
                min((kind - 6) // 4, 3)
            ]
            for stream, _ in itertools.product(quarters, range(8 // digits)):
                number = stream.coded(SYMBOL_CODES[kind])
                block += [lowest + number // base**digit % base for digit in range(digits)]
        symbols += block
    must(len(symbols) - count < 32 and all(len(s.text) - s.at < 8 for s in streams))
    return symbols[:count]


def mask_of(fields, shape, specials):
    lag = math.prod(shape[fields.varint(3) + 1 :])
    mask = []
    for i, symbol in enumerate(symbol_set(fields, math.prod(shape))):
        mask.append((symbol - 5 + (mask[i - lag] if i >= lag else mask[-1] if i else 0)) % 16)
    must(max(mask) <= specials)
    return np.reshape(mask, shape)


def visits(values, passes):
    """Each point in a layer's order, how many passes follow its own, and its prediction."""
    real = values.dtype.type
    yield (0, 0, 0, 0), len(passes), real(0)
    spacing = [2 ** (length - 1).bit_length() for length in values.shape]
    for done, (spline, axis) in enumerate(passes, 1):
        spacing[axis] //= 2
        places = [
            range(0, length, step) for length, step in zip(values.shape, spacing, strict=True)
        ]
        places[axis] = places[axis][1::2]
        for point in itertools.product(*places):
            line = values[(*point[:axis], slice(None), *point[axis + 1 :])]
            at = {o: point[axis] + o * spacing[axis] for o in (-3, -1, 1, 3)}
            present = tuple(o for o in at if 0 <= at[o] < len(line) and (spline or abs(o) == 1))
            extends = present == (-3, -1) and spline == 2
            weights = WEIGHTS.get(present, (-1 / 2, 3 / 2, 0, 0) if extends else (0, 1, 0, 0))
            a, b, c, d = (
                real(w) * line[at[o]] if w else real(0) for o, w in zip(at, weights, strict=True)
            )
            yield point, len(passes) - done, (a + b) + (c + d)


def layered_tile(chunks, shape, dtype, rungs):
    first, real = chunks[0], dtype.type
    centre, radius, finest = np.frombuffer(first.take(3 * dtype.itemsize), dtype)
    most = 2.0 ** (100 if dtype.itemsize == 4 else 1000)
    must(abs(centre) <= most and 0 <= radius <= most and 1 / most <= finest <= most)
    half_steps = []
    while finest < radius:
        half_steps.insert(0, finest)
        finest = finest * real(10)
    must(len(half_steps) <= rungs)
    axes = [axis for axis in range(4) for _ in range((shape[axis] - 1).bit_length()) if half_steps]
    passes = [divmod(first.varint(11), 4) for _ in axes]
    must(sorted(axis for _, axis in passes) == axes)
    specials = np.frombuffer(first.take(first.varint(15) * dtype.itemsize), dtype)
    mask = mask_of(first, shape, len(specials)) if len(specials) else np.zeros(shape, int)

    values, halves = np.full(shape, centre), [radius] * 9
    for layer, chunk in enumerate(chunks[rungs - len(half_steps) :]):
        factor = real(256 - chunk.varint(64)) / real(256)
        symbols = iter(symbol_set(chunk, values.size))
        known = halves
        tightened = itertools.accumulate([half_steps[layer], *[factor] * 8], np.multiply)
        halves = [max(half, old / real(10)) for half, old in zip(tightened, known, strict=True)]
        for point, following, prediction in visits(values, passes):
            k = min(following, 8)
            reach = known[k] - halves[k] if layer else known[k]
            middle, reach = (centre, radius) if mask[point] else (values[point], reach)
            base = min(max(prediction, middle - reach), middle + reach)
            step = real(-2 if prediction > middle else 2) * halves[k]
            values[point] = base + real(next(symbols) - 5) * step
    values[mask > 0] = specials[mask[mask > 0] - 1]
    return values


def tile(chunks, shape, dtype, rungs):
    chunks = [
        unsealed(chunk) if chunk or not at else Fields(b"") for at, chunk in enumerate(chunks)
    ]
    if chunks[0].varint(1):
        must(dtype.name in ("float32", "float64"))
        values = layered_tile(chunks, shape, dtype, rungs)
    else:
        size = math.prod(shape) * dtype.itemsize
        pieces = [min(size - at, 2**18) for at in range(0, size, 2**18)]
        data = b"".join(spec_decoder.chunk(chunks[0].text(), piece, None) for piece in pieces)
        values = np.frombuffer(data, dtype).reshape(shape)
    must(not any(chunk.left for chunk in chunks))
    return values


def entry(index, stored, dropped):
    name, dtype = index.text().decode(), TYPES.get(index.text().decode())
    must(dtype)
    role, rank = index.varint(2), index.varint(4)
    axes = [(1, 1)] * (4 - rank) + [(index.varint(), index.varint()) for _ in range(rank)]
    shape, edges = zip(*axes, strict=True)
    must(math.prod(filter(None, shape)) <= 2**48 and 0 < math.prod(edges) <= 2**18)
    must(all(0 <= number < math.inf for number in struct.unpack("<2d", index.take(16))))
    rungs = index.varint(16)
    must(rungs > 0)
    values = np.empty(shape, dtype)
    cuts = [[slice(at, at + edge) for at in range(0, length, edge)] for length, edge in axes]
    boxes = list(itertools.product(*cuts))
    for group in (boxes[at : at + 64] for at in range(0, len(boxes), 64)):
        chunks = [stored.take(index.varint(9 * 2**18)) for _ in range(rungs * len(group))]
        for at, box in enumerate(group):
            own = chunks[at :: len(group)][: max(rungs - dropped, 1)]
            values[box] = tile(own, values[box].shape, values.dtype, rungs)
    values = values.reshape(shape[4 - rank :])
    return name, role, values.T if role == 1 else values


def arrays(data, dropped=0):
    """The arrays by name, without so many of their last rungs."""
    must(len(data) >= 28 and data[:12] == b"\x89TARA\r\n\x1a\1\0\0\0")
    start = len(data) - 8 - int.from_bytes(data[-8:], "little")
    must(start >= 12)
    index, stored = unsealed(data[start:-8]), Fields(data[12:start])
    entries = [entry(index, stored, dropped)]
    while index.left:
        entries.append(entry(index, stored, dropped))
    must(not stored.left)
    return {name: values for name, role, values in entries if role != 2}

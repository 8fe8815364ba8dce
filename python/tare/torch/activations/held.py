"""Saved tensors, and the memory that they share, which is held as it is or packed."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from tare import _native
from tare.errors import TareError
from tare.torch.kernels import extent_of, run

_TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_LEAST_VALUES = 1024  # Fewer do not repay a call.
_VIEWS = ("TBackward0", "TransposeBackward0", "PermuteBackward0", "ViewBackward0")


@dataclass
class ActivationReport:
    """Weights are in none of its figures."""

    #: What PyTorch alone would have held for the backward pass.
    original_bytes: int = 0
    #: What was held in its place.
    held_bytes: int = 0
    #: The most that was held at once, also while blocks were recomputed.
    peak_bytes: int = 0
    #: Under a budget, "keep", "pack" or "recompute" for each block.
    plan: list[str] = field(default_factory=list)


@functools.cache
def _packer(device: torch.device) -> _native.Packer:
    if device.type == "cpu":
        return _native.Packer()
    with torch.cuda.device(device):
        return _native.Packer(functools.partial(torch.empty, dtype=torch.uint8, device=device))


def _source_of(node: Any) -> Any:
    return node.next_functions[0][0] if node.next_functions else None


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_activation(tensor: Tensor) -> bool:
    """Not a weight, a view of one or autocast's copy of one, nor memory of an unusual kind."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.is_conj() or tensor.is_neg():
        return False
    base = _base_of(tensor)
    node = base.grad_fn
    while node is not None and node.name() in ("ToCopyBackward0", *_VIEWS):
        node = _source_of(node)
    return not isinstance(getattr(node, "variable", base), nn.Parameter)


def _key_of(source: Tensor, count: int) -> Hashable:
    storage = StorageWeakRef(source.untyped_storage())  # type: ignore[no-untyped-call]
    return storage, source.storage_offset(), count, source.dtype, source._version


def _way_to_pack(tensor: Tensor, codec: str) -> tuple[str, torch.dtype]:
    """The codec, and the type that it is given."""
    node: Any = tensor.grad_fn
    name = "" if node is None else node.name()
    dtype = tensor.dtype
    if name == "ToCopyBackward0" and dtype == torch.float32 and tensor._version == 0:
        source, index = node.next_functions[0]
        if source is not None and source._input_metadata[index].dtype == torch.bfloat16:
            dtype = torch.bfloat16  # It was widened from that, as in most RMSNorms.
    if codec == "lossless":
        return codec, dtype
    # The backward pass takes the exponential of these, and so needs small absolute errors.
    if name == "LogSoftmaxBackward0":
        return "lossless", torch.float16 if dtype == torch.float32 else dtype
    # Masks, targets and the statistics of norms and of attention stay exact.
    is_feature = tensor.requires_grad and tensor.dim() > 0 and tensor.size(-1) > 1
    return (codec, tensor.dtype) if is_feature else ("lossless", dtype)


class Held:
    """A range of one storage, for as long as a saved tensor lies in it."""

    def __init__(self, ledger: "Ledger", source: Tensor, count: int, codec: str) -> None:
        self.bytes = 0
        self._ledger = ledger
        self._flat: Tensor | None = source.detach().as_strided([count], [1])
        self._source = weakref.ref(source)
        self._version = source._version
        self._packed: _native.PackedValues | None = None
        self._unpacked: Tensor | None = None
        self.users = 0
        self._count, self._dtype, self._device = count, source.dtype, source.device
        self.way = _way_to_pack(source, codec)
        self.exact_way = _way_to_pack(source, "lossless") if codec != "lossless" else self.way
        self.is_input = False  # Of a block that may be recomputed.
        self.is_needed = False  # By the backward pass itself.
        self.original_bytes = self._flat.nbytes
        self._resize(self.original_bytes)

    def __del__(self) -> None:
        self._ledger.live_bytes -= self.bytes

    def make_exact(self) -> bool:
        """Returns whether it could: bits that are lost come back only while the source lasts."""
        if self._packed is None or self.way == self.exact_way:
            self.way = self.exact_way
        elif (source := self._source()) is not None and source._version == self._version:
            self.way, self._flat = self.exact_way, source.detach().as_strided([self._count], [1])
            self._packed = None
            self._resize(self.original_bytes)
            self.pack()
        return self.way == self.exact_way

    def pack(self) -> None:
        flat = self._flat
        if flat is None or flat._version != self._version:
            return
        if self._dtype not in _TYPES or self._count < _LEAST_VALUES:
            return
        codec, dtype = self.way
        if codec == "lossless" and dtype == self._dtype == torch.float16:
            return  # It has too few exponent bits to save any.
        values = flat.data_ptr(), _TYPES[self._dtype], self._count
        packer = _packer(self._device)
        self._packed = run(flat.get_device(), packer.pack, values, codec, _TYPES[dtype])
        self._flat = None
        self._resize(self._packed.bytes)

    def flat(self) -> Tensor:
        if self._flat is not None:
            return unchanged(self._flat, self._version)
        if self._unpacked is not None:
            return self._unpacked
        flat = torch.empty(self._count, dtype=self._dtype, device=self._device)
        values = flat.data_ptr(), _TYPES[self._dtype], self._count
        run(flat.get_device(), _packer(self._device).unpack, self._packed, values)
        if self.is_input:  # A block that is recomputed from it may save it again.
            self._ledger.ranges[_key_of(flat, self._count)] = self
        elif self.users > 1:  # They mostly follow one another, as do a block's projections.
            if (earlier := self._ledger.last_unpacked()) is not None:
                earlier._unpacked = None
            self._unpacked, self._ledger.last_unpacked = flat, weakref.ref(self)
        return flat

    def _resize(self, size: int) -> None:
        self._ledger.live_bytes += size - self.bytes
        self.bytes = size


def unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd leaves this check to whoever holds its tensors."""
    if tensor._version != version:
        raise TareError(
            "a tensor that the backward pass needs was modified by an inplace operation"
        )
    return tensor


class Saved:
    """A tensor as a view of what is held, with the strides that it had."""

    __slots__ = ("_view", "held")

    def __init__(self, held: Held, tensor: Tensor, offset: int) -> None:
        self.held = held
        held.users += 1
        self._view = tensor.shape, tensor.stride(), offset

    def tensor(self) -> Tensor:
        flat = self.held.flat()
        shape, strides, offset = self._view
        return flat.as_strided(shape, strides, flat.storage_offset() + offset)


class Untouched:
    """A saved tensor that is no activation."""

    __slots__ = ("_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor.detach(), tensor._version

    def tensor(self) -> Tensor:
        return unchanged(self._tensor, self._version)


class Ledger:
    """All that is held, oldest first, and its size."""

    def __init__(self, codec: str) -> None:
        self.codec = codec
        self.live_bytes = 0
        self.ranges: weakref.WeakValueDictionary[Hashable, Held] = weakref.WeakValueDictionary()
        self.last_unpacked: Callable[[], Held | None] = lambda: None
        self._last_rounded: deque[weakref.ref[Held]] = deque(maxlen=3)

    def hold(self, tensor: Tensor, *, exactly: bool = False) -> tuple[Saved, bool]:
        """Also returns whether no earlier tensor shares its memory."""
        source = _base_of(tensor)
        # Slices of one result, such as a fused projection's, share a copy of all of it.
        if source.dtype != tensor.dtype or source.numel() > 8 * tensor.numel():
            source = tensor
        count = extent_of(source)
        end = tensor.storage_offset() + extent_of(tensor) - source.storage_offset()
        if source is not tensor and not extent_of(tensor) <= end <= count:
            source, count = tensor, extent_of(tensor)
        key = _key_of(source, count)
        held = self.ranges.get(key)
        is_new = held is None or (exactly and not held.make_exact())
        if held is None or is_new:
            # What lies in the gaps of a strided tensor must not spoil its scales.
            codec = self.codec if count <= source.numel() else "lossless"
            held = self.ranges[key] = Held(self, source, count, codec)
        if exactly:
            held.make_exact()
        elif held.way != held.exact_way:
            self._note_rounding(held, tensor)
        return Saved(held, tensor, int(tensor.storage_offset() - source.storage_offset())), is_new

    def _note_rounding(self, held: Held, tensor: Tensor) -> None:
        """Attention's backward pass takes the exponential of queries times keys, which must not be
        rounded. They are known for what they are only by the output, which is saved after them."""
        if tensor.grad_fn is not None and tensor.grad_fn.name().startswith("ScaledDotProduct"):
            while self._last_rounded:
                if (operand := self._last_rounded.pop()()) is not None:
                    operand.make_exact()
        else:
            self._last_rounded.append(weakref.ref(held))

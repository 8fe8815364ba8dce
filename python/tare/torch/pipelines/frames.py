"""The tensors that cross between two stages, as a description and a list of frames."""

from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from tare import _native
from tare.torch.distributed.channel import SUMMED_TYPES, is_lossy, values_of
from tare.torch.kernels import run


class Described(msgspec.Struct, array_like=True):
    dtype: str
    shape: list[int]
    requires_grad: bool
    frames: list[tuple[int, bool]]  # The bytes of each, and whether it is coded.


class Framer:
    def __init__(self, codec: str, device: torch.device) -> None:
        is_lossy(codec)
        name, self._device = "lossless" if codec == "auto" else codec, device
        self._gpu = device.index if device.type == "cuda" else -1
        kind = _native.Device[device.type]
        self._codec = (
            None if name == "none" else run(self._gpu, lambda _: _native.make_codec(name, kind))
        )

    def encode(self, tensor: Tensor) -> tuple[Described, list[Tensor]]:
        flat = tensor.detach().contiguous().view(-1)
        frames = [self._frame_of(piece) for piece in self._pieces_of(flat)]
        lengths = [(len(frame), is_coded) for frame, is_coded in frames]
        dtype = str(tensor.dtype).removeprefix("torch.")
        described = Described(dtype, list(tensor.shape), tensor.requires_grad, lengths)
        return described, [frame for frame, _ in frames]

    def room_for(self, described: Described) -> list[Tensor]:
        return [self._bytes(length) for length, _ in described.frames]

    def decode(self, described: Described, frames: Sequence[Tensor]) -> Tensor:
        dtype = getattr(torch, described.dtype)
        tensor = torch.empty(described.shape, dtype=dtype, device=self._device)
        pieces = self._pieces_of(tensor.view(-1))
        for piece, frame, (_, is_coded) in zip(pieces, frames, described.frames, strict=True):
            if is_coded and self._codec:
                run(self._gpu, self._codec.decode, frame.data_ptr(), len(frame), values_of(piece))
            else:
                piece.view(torch.uint8).copy_(frame)
        return tensor

    def _pieces_of(self, flat: Tensor) -> Sequence[Tensor]:
        flat = flat.as_strided(flat.shape, [1])  # One element is contiguous with any stride.
        return flat.split(_native.MAX_FRAME_VALUES) if len(flat) else ()  # type: ignore[no-untyped-call]

    def _bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._device)

    def _frame_of(self, piece: Tensor) -> tuple[Tensor, bool]:
        if self._codec and piece.dtype in SUMMED_TYPES:
            codec, values = self._codec, values_of(piece)
            if codec.takes(values[1]) and codec.capacity(*values[1:]) < piece.nbytes:
                frame = self._bytes(piece.nbytes)
                length = run(self._gpu, codec.encode, values, frame.data_ptr(), len(frame))
                if length is not None:
                    return frame[:length], True
        return piece.view(torch.uint8), False

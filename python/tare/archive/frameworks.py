"""Between bytes and the tensors of PyTorch or NumPy. Neither is imported until it is used."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tare.errors import TareError, first_line

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Bytes = NDArray[np.uint8]

# PyTorch and NumPy (with ml_dtypes) agree on these names.
_TYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # Two values to an element, along the last dimension.
}
_STORED_TYPES = {name: stored for stored, name in _TYPES.items()}


def allocate(count: int) -> Bytes:
    """NumPy asks for huge pages, which are several times quicker to touch than PyTorch's."""
    import numpy as np

    return np.empty(count, np.uint8)


class NumPy:
    def __init__(self, device: Any) -> None:
        if device not in ("cpu", None):
            raise TareError(f"NumPy arrays live on the cpu, not on {device!r}")

    def view(self, data: Bytes, dtype: str, shape: Sequence[int]) -> Any:
        import numpy as np

        if dtype.startswith(("BF", "F8")):
            with contextlib.suppress(ImportError):
                importlib.import_module("ml_dtypes")
        try:
            element = np.dtype(_TYPES.get(dtype, dtype))
        except TypeError:
            hint = 'use framework="pt", or for BF16 and FP8 install ml_dtypes'
            raise TareError(f"NumPy has no type for {dtype}: {hint}") from None
        return data.view(element).reshape(shape)

    def compact(self, tensor: Any) -> Any:
        import numpy as np

        return np.array(tensor, order="C")

    def place(self, tensor: Any) -> Any:
        return tensor


class Torch:
    def __init__(self, device: Any) -> None:
        try:
            self._torch = importlib.import_module("torch")
            self._device = self._torch.device("cpu" if device is None else device)
        except ImportError:
            raise TareError('PyTorch is not installed; framework="np" needs only NumPy') from None
        except (RuntimeError, TypeError) as error:
            raise TareError(f"device cannot be {device!r}: {first_line(error)}") from None

    def view(self, data: Bytes, dtype: str, shape: Sequence[int]) -> Any:
        element = getattr(self._torch, _TYPES.get(dtype, ""), None)
        if element is None:
            raise TareError(f"this PyTorch has no type for {dtype}")
        if dtype == "F4":
            if shape[-1] % 2:
                raise TareError(f"PyTorch holds F4 in pairs, and a row has {shape[-1]} values")
            shape = [*shape[:-1], shape[-1] // 2]
        if not data.size:
            return self._torch.empty(shape, dtype=element, device="cpu")
        return self._torch.from_numpy(data).view(element).reshape(shape)

    def compact(self, tensor: Any) -> Any:
        return tensor.clone(memory_format=self._torch.contiguous_format)

    def place(self, tensor: Any) -> Any:
        return tensor.to(self._device)


def framework_named(name: str, device: Any) -> NumPy | Torch:
    if name in ("pt", "torch", "pytorch"):
        return Torch(device)
    if name in ("np", "numpy"):
        return NumPy(device)
    raise TareError(f"framework must be 'pt' or 'np', not {name!r}")


def flatten(name: str, tensor: Any) -> tuple[str, list[int], Bytes]:
    """A tensor's stored type, shape and row-major bytes, which are copied only if need be."""
    import numpy as np

    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        if tensor.layout != torch.strided or tensor.is_meta:
            raise TareError(f"{name!r} is not a dense tensor with data")
        dtype = stored_type(name, str(tensor.dtype).removeprefix("torch."))
        shape = list(tensor.shape)
        if dtype == "F4":
            shape = [*shape[:-1], 2 * shape[-1]] if shape else [2]
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # A dimension of one or no elements counts as contiguous with any stride.
        return dtype, shape, flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()
    if isinstance(tensor, np.ndarray | np.generic):
        dtype = stored_type(name, tensor.dtype.name)
        array = np.ascontiguousarray(tensor, dtype=tensor.dtype.newbyteorder("="))
        return dtype, list(tensor.shape), array.reshape(-1).view(np.uint8)
    raise TareError(f"{name!r} is {type(tensor).__name__}; expected a tensor or an array")


def stored_type(name: str, element: str) -> str:
    if element not in _STORED_TYPES:
        raise TareError(f"{name!r} is {element}, which safetensors cannot hold")
    return _STORED_TYPES[element]

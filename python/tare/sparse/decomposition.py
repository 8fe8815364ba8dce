"""Sparse tensors of three to five modes, and their CP decompositions."""

import importlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tare import _native
from tare.core.job import run_job
from tare.core.values import assign, choose
from tare.errors import TareError
from tare.sparse import sources
from tare.sparse.arrays import device_options, numpy


class Tensor:
    """A sparse tensor, laid out once for each mode.

    `indices` is [entries, modes], or the path of a file in FROSTT's .tns format, which has the
    values too. The shape is by default the least that holds them.
    """

    def __init__(
        self,
        indices: Any,
        values: Any = None,
        shape: Sequence[int] | None = None,
        *,
        repeats: Literal["sum", "mean"] = "sum",
        device: str = "cpu",
    ) -> None:
        indices, values, self.shape = _entries(indices, values, shape)
        arguments = choose(_native.Repeats, "repeats", repeats), device_options(device)
        self._native = _native.SparseTensor(
            self.shape, numpy.rows(indices), numpy.rows(values), *arguments
        )
        self.nnz = self._native.entries

    def mttkrp(self, factors: Sequence[Any], mode: int) -> NDArray[np.float64]:
        """The mode's unfolding, times the Khatri-Rao product of the other modes' factors."""
        if len(factors) != len(self.shape) or mode not in range(len(self.shape)):
            raise TareError(
                f"{len(factors)} factors and mode {mode!r} do not fit {len(self.shape)} modes"
            )
        others = [_real(each, 2) for index, each in enumerate(factors) if index != mode]
        out = np.empty((self.shape[mode], others[0].shape[1]))
        rows = [numpy.rows(each) for each in (*others[:mode], out, *others[mode:])]
        self._native.mttkrp(mode, rows, rows[mode])
        return out

    def __repr__(self) -> str:
        return f"<tare.sparse.Tensor of {' x '.join(map(str, self.shape))}, {self.nnz} entries>"


@dataclass
class CP:
    """The entry at (i, j, k) is the sum over r of weights[r] * A[i, r] * B[j, r] * C[k, r]."""

    weights: NDArray[np.float64]
    factors: list[NDArray[np.float64]]
    fit: float = 0.0  #: 1 - |tensor - model| / |tensor|
    iterations: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.factors))

    def predict(self, indices: Any) -> NDArray[np.float64]:
        """The model's values at [entries, modes]."""
        indices = _coordinates(indices, len(self.factors))
        return _native.predict_entries(_arrays_of(self), numpy.rows(indices))

    def update(
        self,
        indices: Any,
        values: Any = None,
        shape: Sequence[int] | None = None,
        *,
        max_iterations: int = 5,
        tolerance: float = 1e-4,
        device: str = "cpu",
        ranks: _native.Transport | None = None,
    ) -> "CP":
        """A model of these entries too, such as new slices. It stands in for the earlier ones."""
        indices, values, least = _entries(indices, values, shape, ranks)
        if shape is None and len(least) == len(self.shape):
            least = tuple(map(max, least, self.shape))
        tensor = Tensor(indices, values, least, device=device)
        return _fit(
            tensor, "update", self, ranks, max_iterations=max_iterations, tolerance=tolerance
        )

    def to_tensorly(self) -> Any:
        return _library("tensorly").cp_tensor.CPTensor((self.weights, self.factors))

    def to_pyttb(self) -> Any:
        return _library("pyttb").ktensor(self.factors, self.weights)


def cp(
    indices: Any,
    values: Any = None,
    shape: Sequence[int] | None = None,
    rank: int = 16,
    seed: int = 0,
    *,
    init: Any = None,
    max_iterations: int = 1000,
    tolerance: float = 1e-4,
    device: str = "cpu",
    ranks: _native.Transport | None = None,
) -> CP:
    """Fits a tensor whose other entries are zeros, until the fit changes by less than `tolerance`.

    `indices` may also be a Tensor, or a .tns file. `init` is a model or a list of factors to start
    from. With `ranks`, each rank gives its own entries, and all get the same model.
    """
    tensor = _as_tensor(indices, values, shape, ranks, repeats="sum", device=device)
    return _fit(
        tensor,
        "decompose",
        init,
        ranks,
        rank=rank,
        seed=seed,
        max_iterations=max_iterations,
        tolerance=tolerance,
    )


def complete(
    indices: Any,
    values: Any = None,
    shape: Sequence[int] | None = None,
    rank: int = 16,
    seed: int = 0,
    *,
    init: Any = None,
    regularization: float = 1e-2,
    max_iterations: int = 200,
    tolerance: float = 1e-4,
    device: str = "cpu",
    ranks: _native.Transport | None = None,
) -> CP:
    """As `cp`, for a tensor whose other entries are unknown. Repeated entries are averaged."""
    tensor = _as_tensor(indices, values, shape, ranks, repeats="mean", device=device)
    options = {"regularization": regularization, "max_iterations": max_iterations}
    return _fit(
        tensor, "complete", init, ranks, rank=rank, seed=seed, tolerance=tolerance, **options
    )


def _fit(tensor: Tensor, how: str, start: Any, ranks: Any, **settings: Any) -> CP:
    options = _native.CpOptions()
    assign(options, **settings)
    arrays = [] if start is None else _arrays_of(start)
    found = run_job(lambda progress: tensor._native.fit(how, options, arrays, ranks, progress))
    found["factors"] = [each.reshape(-1, len(found["weights"])) for each in found["factors"]]
    return CP(**found)


def _arrays_of(model: Any) -> list[Any]:
    """The weights, and each factor flat. TensorLy's and pyttb's models will do."""
    factors = getattr(model, "factor_matrices", getattr(model, "factors", model))
    factors = [_real(each, 2) for each in factors]
    if len({each.shape[1] for each in factors}) != 1:
        raise TareError(
            f"the factors' shapes are {[each.shape for each in factors]}; expected one rank"
        )
    weights = _real(getattr(model, "weights", np.ones(factors[0].shape[1])), 1)
    if len(weights) != factors[0].shape[1]:
        raise TareError(f"{len(weights)} weights do not fit factors of rank {factors[0].shape[1]}")
    return [weights, *(each.ravel() for each in factors)]


def _as_tensor(indices: Any, values: Any, shape: Any, ranks: Any, **options: Any) -> Tensor:
    if not isinstance(indices, Tensor):
        return Tensor(*_entries(indices, values, shape, ranks), **options)
    if values is not None or shape is not None:
        raise TareError("a Tensor has values and a shape of its own")
    return indices


def _entries(
    indices: Any, values: Any, shape: Any, ranks: Any = None
) -> tuple[Any, Any, tuple[int, ...]]:
    if isinstance(indices, str | os.PathLike) != (values is None):
        raise TareError("expected indices and values, or a .tns file alone")
    if values is None:
        indices, values = _read_frostt(os.fspath(indices))
    if shape is None and ranks is not None:
        raise TareError("ranks must all give the shape")
    if shape is not None and (np.ndim(shape) != 1 or np.asarray(shape).dtype.kind != "i"):
        raise TareError(f"shape is {shape!r}; expected the size of each mode")
    indices = _coordinates(indices, None if shape is None else len(shape))
    if shape is None:
        shape = np.minimum(indices.max(0, initial=0).astype(np.int64), 1 << 62) + 1
    return indices, _real(values, 1), tuple(map(int, shape))


def _coordinates(indices: Any, modes: int | None) -> NDArray[Any]:
    array = sources.as_indices(sources.on_host(indices))
    if array.ndim != 2 or modes not in (None, array.shape[1]):
        raise TareError(
            f"indices have the shape {list(array.shape)}; expected [entries, {modes or 'modes'}]"
        )
    return array


def _real(given: Any, axes: int) -> NDArray[np.float64]:
    array = sources.on_host(given)
    if array.dtype.kind not in "biuf" or array.ndim != axes:
        raise TareError(
            f"expected real numbers on {axes} axes, not {array.dtype} {list(array.shape)}"
        )
    return np.ascontiguousarray(array, np.float64)


def _read_frostt(path: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """A line has an entry's indices, which count from 1, and then its value."""
    with sources.text_of(path) as text, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of an empty file.
        table = np.loadtxt(text, ndmin=2)
    if not table.size:
        raise TareError(f"{path}: has no entries")
    indices = table[:, :-1]
    is_wrong = ~((indices >= 1) & (indices < 1 << 31) & (indices == np.floor(indices))).all(1)
    if is_wrong.any():
        entry = int(is_wrong.argmax())
        raise TareError(
            f"{path}: entry {entry + 1} is at {indices[entry].tolist()}; "
            "indices are whole, and count from 1"
        )
    return indices.astype(np.int32) - 1, table[:, -1]


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise TareError(f"this needs {name}: pip install {name}") from None

"""The library's calls, on the arrays of NumPy or of PyTorch alike."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tare._native import Reduce, SparseMatrix

#: Address, type, count, width and stride.
Rows = tuple[int, str, int, int, int]


class Library(Protocol):
    def packed(self, array: Any) -> Any:
        """The matrix or vector, or a copy if its rows are not contiguous and apart."""

    def rows(self, array: Any) -> Rows:
        """Of what `packed` or `empty` gave."""

    def empty(self, like: Any, *shape: int, of_sums: bool = False) -> Any: ...

    def run(self, like: Any, method: Callable[..., None], *arguments: Any) -> None:
        """Calls the method with an executor for the array's device."""


class Scoring(NamedTuple):
    heads: int
    is_additive: bool
    factor: float
    dropout: float


def _optional(library: Library, array: Any) -> Rows | None:
    return None if array is None else library.rows(array)


def multiply(
    library: Library, a: SparseMatrix, x: Any, values: Any, reduce: Reduce, out: Any = None
) -> Any:
    x, values = library.packed(x), None if values is None else library.packed(values)
    out = library.empty(x, a.rows, x.shape[1]) if out is None else out
    rows = library.rows
    library.run(x, a.multiply, rows(x), rows(out), reduce, _optional(library, values))
    return out


def max_backward(
    library: Library, a: SparseMatrix, x: Any, values: Any, out: Any, of_out: Any
) -> tuple[Any, Any]:
    """The gradient of x, and the share of each of the entries that tie."""
    given = [library.packed(each) for each in (x, out, of_out)]
    values = None if values is None else library.packed(values)
    shares, of_x = library.empty(x, *out.shape), library.empty(x, *x.shape)
    rows = map(library.rows, (*given, shares, of_x))
    library.run(x, a.max_backward, *rows, _optional(library, values))
    return of_x, shares


def sample_product(library: Library, a: SparseMatrix, x: Any, y: Any) -> Any:
    x, y, out = library.packed(x), library.packed(y), library.empty(x, a.entries)
    library.run(x, a.sample_product, *map(library.rows, (x, y, out)))
    return out


def _attention(library: Library, arrays: list[Any], seed: Any, scoring: Scoring) -> tuple[Any, ...]:
    """`arrays` are q, k, v, the bias, out and the softmax."""
    q, k, v, bias, out, softmax = (_optional(library, each) for each in arrays)
    heads, is_additive, factor, dropout = scoring
    address = 0 if seed is None else library.rows(seed)[0]
    return q, k, v, heads, is_additive, factor, bias, dropout, address, out, softmax


def attend(
    library: Library, a: SparseMatrix, inputs: list[Any], seed: Any, scoring: Scoring
) -> tuple[Any, Any]:
    """The result and the state of its softmax. `inputs` are q, k, v and the bias."""
    inputs = [None if each is None else library.packed(each) for each in inputs]
    v = inputs[2]
    out = library.empty(v, a.rows, v.shape[1])
    softmax = library.empty(v, a.rows, 2 * scoring.heads, of_sums=True)
    library.run(v, a.attend, _attention(library, [*inputs, out, softmax], seed, scoring))
    return out, softmax


def attend_backward(
    library: Library, a: SparseMatrix, saved: list[Any], seed: Any, scoring: Scoring, of_out: Any
) -> list[Any]:
    """The gradients of the inputs that were given. `saved` has them, and what `attend` gave."""
    saved = [None if each is None else library.packed(each) for each in saved]
    of_out = library.packed(of_out)
    gradients = [None if each is None else library.empty(each, *each.shape) for each in saved[:4]]
    rows = (_optional(library, each) for each in (of_out, *gradients))
    library.run(of_out, a.attend_backward, _attention(library, saved, seed, scoring), *rows)
    return [each for each in gradients if each is not None]

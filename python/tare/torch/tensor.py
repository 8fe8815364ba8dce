"""The tensor that takes a weight's place. Modules keep their own classes and their own forward."""

import copy
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch._C._dynamo import eval_frame
from torch.utils._pytree import tree_leaves, tree_map_only

from tare.errors import TareError
from tare.torch import kernels, ops
from tare.torch.handles import matrix_of, new_handle

aten = torch.ops.aten

# Replacements for some of PyTorch's functions, above autograd. functions.py fills it in.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}

_NO_MEMORY = "a packed weight has no plain memory to read or to assign to .data: use its clone()"


def can_pack(tensor: Tensor, device: torch.device) -> bool:
    return (
        tensor.dtype == torch.bfloat16
        and tensor.dim() == 2
        and all(0 < side <= 1 << 24 for side in tensor.shape)
        and device.type in ("cpu", "cuda")
    )


class PackedTensor(Tensor):
    """A BF16 matrix that is held packed, or a view of one.

    Products and embedding() read it as it is. Any other operator gets an unpacked copy, and if it
    writes to that, the copy is packed again.
    """

    handle: Tensor  # Shared by all views.
    matrix_shape: tuple[int, int]
    is_matrix: bool  # The whole of it, with its own strides.
    compute_dtype: torch.dtype  # Of the inputs that it takes, and of the rows that it gives.

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Makes a parameter as nn.Parameter does, since libraries call type(weight)(...)."""
        if not isinstance(data, cls) and can_pack(data, data.device):
            data = pack(data, data.device)
        return nn.Parameter(data, requires_grad)

    def unpack(self) -> Tensor:
        """A plain copy, outside autograd."""
        with DisableTorchFunctionSubclass():
            return seen_as(self, ops.unpack(self.handle, *self.matrix_shape))

    @property
    def packed_bytes(self) -> int:
        """Of the whole matrix, as held: metadata and padding included."""
        return matrix_of(self.handle).bytes

    @property
    def is_held_transposed(self) -> bool:
        """Whether its layout suits x @ weight, rather than linear() and embedding()."""
        return kernels.is_transposed(self.handle)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # Writing makes a new matrix, so copies may share the old one.
        if id(self.handle) not in memo:
            memo[id(self.handle)] = new_handle(matrix_of(self.handle), self.device)
        copied = view_like(self, self, memo[id(self.handle)]).requires_grad_(self.requires_grad)
        vars(copied).update(copy.deepcopy(own_attributes(self), memo), _tare_is_copy=True)
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A layout is never stored. The empty tensor carries the device through map_location.
        state = self.unpack().cpu(), self.handle.new_empty(0), self.requires_grad
        return _restore, (*state, own_attributes(self), self.compute_dtype, self.is_held_transposed)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["handle"], (
            self.matrix_shape,
            self.storage_offset(),
            self.dtype,
            self.compute_dtype,
        )

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, size: Any, stride: Any) -> Tensor:
        matrix_shape, *more = rest
        return _wrap(inner["handle"], matrix_shape, size, stride, *more)

    def _stable_hash_for_caching(self) -> str:
        """What torch.compile's cache must tell apart."""
        view = self.shape, self.stride(), self.device, self.requires_grad
        return repr((view, self.__tensor_flatten__()))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            return FUNCTIONS.get(func, func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with DisableTorchFunctionSubclass():
            return _dispatch(func, args, kwargs or {})


# torch.compile sees packed weights as operators. Where it leaves a caller uncompiled, it must not
# take this glue for a model of its own.
for _entry in (PackedTensor.__torch_function__, PackedTensor.__torch_dispatch__):
    _skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_entry.__code__, eval_frame._FrameExecStrategy(_skip, _skip))


def pack(
    weights: Tensor,
    device: torch.device,
    compute_dtype: torch.dtype = torch.bfloat16,
    transposed: bool = False,
) -> PackedTensor:
    rows, columns = weights.shape
    handle, shape = kernels.pack(weights.detach(), device, transposed), (rows, columns)
    return _wrap(handle, shape, shape, (columns, 1), compute_dtype=compute_dtype)


def _wrap(
    handle: Tensor,
    matrix_shape: tuple[int, int],
    size: Any,
    stride: Any,
    offset: Any = 0,
    dtype: torch.dtype = torch.bfloat16,
    compute_dtype: torch.dtype = torch.bfloat16,
) -> PackedTensor:
    # A view shares its base's version counter, which an inference tensor could not.
    with torch.inference_mode(False):
        tensor: PackedTensor = Tensor._make_wrapper_subclass(
            PackedTensor, size, stride, offset, dtype=dtype, device=handle.device
        )
    if type(handle) is Tensor:
        # PyTorch lets a plain tensor take over this empty storage, and would then read address 0.
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, _NO_MEMORY)
    tensor.handle, tensor.matrix_shape, tensor.compute_dtype = handle, matrix_shape, compute_dtype
    whole = matrix_shape, (matrix_shape[1], 1), torch.bfloat16
    tensor.is_matrix = (tuple(size), tuple(stride), dtype) == whole
    return tensor


def view_like(base: PackedTensor, like: Tensor, handle: Tensor | None = None) -> PackedTensor:
    outline = like.shape, like.stride(), like.storage_offset(), like.dtype
    handle = base.handle if handle is None else handle
    return _wrap(handle, base.matrix_shape, *outline, base.compute_dtype)


def seen_as(view: PackedTensor, matrix: Tensor) -> Tensor:
    if view.is_matrix:
        return matrix
    typed = matrix.view(-1).view(view.dtype)
    return typed.as_strided(view.shape, view.stride(), view.storage_offset())


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """What nn.Parameter, a library or the user has hung on a tensor."""
    ours = PackedTensor.__annotations__
    return {name: value for name, value in vars(tensor).items() if name not in ours}


def become(parameter: Tensor, value: Tensor) -> None:
    """Gives a parameter another value of any class. It stays the same object, so ties hold."""
    successor: Tensor = nn.Parameter(value, parameter.requires_grad)
    vars(successor).update(own_attributes(parameter))
    if not isinstance(value, PackedTensor):
        vars(successor).pop("_tare_is_copy", None)
    if weakref.getweakrefs(parameter) and parameter._use_count() == 1:
        # swap_tensors() refuses these. They are torch.compile's, whose guards will see the change.
        torch._C._swap_tensor_impl(parameter, successor)
        parameter.__class__, successor.__class__ = type(successor), type(parameter)
        parameter.__dict__, successor.__dict__ = vars(successor), vars(parameter)
    else:
        torch.utils.swap_tensors(parameter, successor)  # type: ignore[no-untyped-call]


def warn_of_unpacking(value: Tensor) -> None:
    """For a value that is about to take a packed weight's place."""
    if not isinstance(value, PackedTensor) and not value.is_meta:
        warnings.warn(
            f"packed weights are being replaced by dense {value.dtype} ones", stacklevel=1
        )


def _restore(
    dense: Tensor,
    place: Tensor,
    requires_grad: bool,
    attributes: dict[str, Any],
    compute_dtype: torch.dtype = torch.bfloat16,
    transposed: bool = False,
) -> Tensor:
    device = place.device
    packs = can_pack(dense, device)
    tensor = pack(dense, device, compute_dtype, transposed) if packs else dense.to(device)
    vars(tensor.requires_grad_(requires_grad)).update(attributes)
    return tensor


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs any operator of PyTorch on a packed tensor, below autograd."""
    # Composites such as reshape() come whole in inference mode.
    if func._can_decompose():
        return func.decompose(*args, **kwargs)
    if func is aten.record_stream.default:  # Its schema says that it writes.
        return kernels.record_stream(args[0].handle, args[1])
    if func._schema.is_mutable:
        return _write(func, args, kwargs)
    special = _view if func.is_view else _SPECIAL.get(func)
    if special is not None and (result := special(func, *args, **kwargs)) is not None:
        return result
    args, kwargs = _unpacked((args, kwargs))
    return func(*args, **kwargs)


def _unpacked(arguments: Any) -> Any:
    """Where a weight meets other tensors, those in BF16 are all promoted to its compute type."""
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
    dtypes = [each.compute_dtype for each in tensors if isinstance(each, PackedTensor)]
    dtype = dtypes[0] if len(tensors) > 1 else torch.bfloat16

    def open_up(tensor: Tensor) -> Tensor:
        dense = tensor.unpack() if isinstance(tensor, PackedTensor) else tensor
        return dense.to(dtype) if dense.dtype == torch.bfloat16 != dtype else dense

    return tree_map_only(Tensor, open_up, arguments)


def _is_real(tensor: PackedTensor) -> bool:
    return type(tensor.handle) is Tensor


def _view(func: Any, tensor: PackedTensor, *args: Any, **kwargs: Any) -> Any:
    """Views stay packed: writes reach the weight, and autograd saves no dense copy."""
    if func in (aten.detach.default, aten.alias.default):
        return view_like(tensor, tensor)
    if not _is_real(tensor):
        return None
    outline = seen_as(tensor, torch.empty(tensor.matrix_shape, dtype=torch.bfloat16, device="meta"))
    views = func(outline, *args, **kwargs)
    return tree_map_only(Tensor, lambda view: view_like(tensor, view), views)


def _move(
    func: Any, tensor: PackedTensor, device: Any = None, dtype: Any = None, **_: Any
) -> Tensor | None:
    """A matrix stays packed on another device, and becomes plain in another type."""
    moves = device not in (None, tensor.device) and dtype in (None, torch.bfloat16)
    if moves and tensor.is_matrix and _is_real(tensor) and can_pack(tensor, device):
        return pack(tensor.unpack(), device, tensor.compute_dtype, tensor.is_held_transposed)
    return None


def _product(func: Any, *operands: Any, **scales: Any) -> Tensor | None:
    """x @ weight, x @ weight.T, and linear() as PyTorch's own C++ calls it."""
    *biases, x, weight = operands
    if scales or not isinstance(weight, PackedTensor):
        return None
    rows, columns = weight.matrix_shape
    bias = biases[0] if biases else None
    is_transposed = (weight.shape, weight.stride()) == ((columns, rows), (1, columns))
    if weight.is_matrix or (is_transposed and weight.dtype == torch.bfloat16):
        return ops.multiply(x, weight, bias, weight.compute_dtype, direct=weight.is_matrix)
    return None


_SPECIAL = {aten._to_copy.default: _move, aten.mm.default: _product, aten.addmm.default: _product}


def _write(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    targets = [given.get(each.name) for each in func._schema.arguments if each.is_write]
    written = [each for each in tree_leaves(targets) if isinstance(each, PackedTensor)]
    if written and (torch.Tag.inplace_view in func.tags or not all(map(_is_real, written))):
        raise TareError(
            f"{func} cannot change a packed weight's shape, or run on it while compiled"
        )
    handles = {id(each.handle): each.handle for each in written}
    matrices = {key: kernels.unpack(handle) for key, handle in handles.items()}
    originals = {}

    def open_up(tensor: PackedTensor) -> Tensor:
        matrix = matrices.get(id(tensor.handle))
        dense = tensor.unpack() if matrix is None else seen_as(tensor, matrix)
        originals[id(dense)] = tensor
        return dense

    args, kwargs = tree_map_only(PackedTensor, open_up, (args, kwargs))
    result = func(*args, **kwargs)
    for key, handle in handles.items():
        packed = kernels.pack(matrices[key], handle.device, kernels.is_transposed(handle))
        handle.set_(packed)  # type: ignore[call-overload]
        torch.autograd.graph.increment_version(handle)
    return tree_map_only(Tensor, lambda each: originals.get(id(each), each), result)

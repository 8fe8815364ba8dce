"""Which nodes of an FX graph have lowerings, and applying those."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from tare.errors import TareError
from tare.torch.compiler.expression import Expression, Graph, require
from tare.torch.compiler.lowering import FREE, LOWERINGS, Result

# On a CPU, PyTorch's vector code beats calls of the C library for more elements than this.
_MOST_LIBRARY_CALLS = 1024


class Layout(NamedTuple):
    """A tensor's description, with the sizes that it had when it was traced."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int]

    def stride(self) -> list[int]:
        return self.strides

    def dense_strides(self, shape: list[int]) -> list[int]:
        """For a tensor of that shape whose axes lie in memory in the same order as this one's."""
        if shape == self.shape:
            return self.strides
        strides, stride = [0] * len(shape), 1
        for axis in sorted(range(len(shape)), key=lambda axis: (self.strides[axis], -axis)):
            strides[axis], stride = stride, stride * max(shape[axis], 1)
        return strides

    def is_dense(self) -> bool:
        span = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != span:
                return 0 in self.shape
            span *= size
        return True


def _traced(number: Any) -> Any:
    """The value that a symbol had. Asking for it in this way adds no guard."""
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        number = number.node.hint
    require(isinstance(number, int | float), "sizes that do not depend on data")
    return number


def layout_of(node: Node) -> Layout:
    value = node.meta.get("val")
    require(isinstance(value, Tensor), "tensors")
    assert value is not None
    is_plain = not (value.is_nested or value.is_neg() or value._is_zerotensor())
    require(value.layout == torch.strided and is_plain, "strided tensors")
    return Layout(value.dtype, [*map(_traced, value.shape)], [*map(_traced, value.stride())])


def device_of(node: Node) -> torch.device | None:
    value = node.meta.get("val")
    return getattr(value[0] if isinstance(value, list | tuple) and value else value, "device", None)


def _key(node: Node) -> Any:
    keys = node.target, getattr(node.target, "overloadpacket", None), str(node.target)
    return next((key for key in keys if key in LOWERINGS), None)


def is_free(node: Node) -> bool:
    return _key(node) in FREE


def is_mutation(node: Node) -> bool:
    return node.op == "call_function" and getattr(
        getattr(node.target, "_schema", 0), "is_mutable", False
    )


def is_unpacking(node: Node) -> bool:
    return node.target is torch.ops.tare.unpack.default


def apply(node: Node, value_of: Callable[[Node], Any], function: Any) -> Any:
    return function(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))


def noting_repeats(value: Expression, node: Node) -> Expression:
    noted = Expression(value.graph, value.node, value.dtype)
    noted.repeats = [axis for axis, stride in enumerate(layout_of(node).strides) if stride == 0]
    return noted


def lower(graph: Graph, nodes: Iterable[Node], values: dict[Node, Any]) -> None:
    """Adds the nodes' expressions to `values`, which has those of their inputs."""
    for node in nodes:
        if _key(node) not in LOWERINGS:
            raise TareError(f"{node.target} has no lowering")
        dtype = getattr(node.meta["val"], "dtype", torch.float32)
        arguments, options = map_arg((node.args, node.kwargs), values.__getitem__)
        value = LOWERINGS[_key(node)](Result(graph, dtype), *arguments, **options)
        is_one = isinstance(value, Expression)
        values[node] = noting_repeats(value.to(dtype), node) if is_one else value


def pays_to_lower(node: Node) -> bool:
    """Tries the lowering on the traced sizes, and compares its shape with PyTorch's."""
    device = device_of(node)
    if node.op != "call_function" or _key(node) not in LOWERINGS or is_mutation(node):
        return False
    if device is None or device.type not in ("cpu", "cuda") or node.kwargs.get("pin_memory"):
        return False
    if node.target is operator.getitem:
        return is_free(node.all_input_nodes[0]) and pays_to_lower(node.all_input_nodes[0])
    graph, values = Graph(), dict[Node, Any]()
    try:
        for source in node.all_input_nodes:
            if device_of(source) is None:
                values[source] = _traced(source.meta.get("val"))
            else:
                require(device_of(source) == device, "one device")
                values[source] = noting_repeats(graph.argument(layout_of(source)), source)
        lower(graph, [node], values)
        if isinstance(values[node], list):
            return True
        layout = layout_of(node)
        # PyTorch's own views of a result rely on the layout that it was traced with.
        is_fresh = is_free(node) or (
            layout.is_dense() and _traced(node.meta["val"].storage_offset()) == 0
        )
    except (TareError, TypeError):  # The second is for an overload with other arguments.
        return False
    is_slow = (
        graph.calls_library
        and device.type == "cpu"
        and torch.Size(layout.shape).numel() > _MOST_LIBRARY_CALLS
    )
    return values[node].shape == layout.shape and is_fresh and not is_slow

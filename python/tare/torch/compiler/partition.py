"""Cuts an FX graph into regions of generated kernels, and PyTorch's operators between them.

A region stays open until one of PyTorch's operators needs something that it computes. Views,
constants and packed matrices belong to no region: each reader repeats them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from tare.torch.compiler import plan
from tare.torch.compiler.nodes import device_of, is_free, is_mutation, is_unpacking, pays_to_lower
from tare.torch.compiler.region import Region
from tare.torch.compiler.sparse import expand_sparse_products

# Bounds the time that grouping takes.
_MOST_NODES = 2000


class _Partition:
    def __init__(self, graph: fx.Graph) -> None:
        self._order = {node: at for at, node in enumerate(graph.nodes)}
        #: For each node that is repeated, the others that it stands for.
        self._roots: dict[Node, set[Node]] = {}
        self._steps: list[Node | dict[Node, None]] = []
        self._open: dict[Node, None] = {}
        self._updated: set[Node] = set()
        self._holders: dict[Node, dict[Node, None]] = {}
        for node in graph.nodes:
            self._place(node)
        self._escaping = {
            root
            for node in graph.nodes
            for root in self._sources(node)
            if node not in self._roots and self._holders.get(root) is not self._holders.get(node)
        }
        self.graph = fx.Graph()
        self._copies: dict[Node, Node] = {}
        for step in self._steps:
            if isinstance(step, Node):
                self._copy(step)
            else:
                self._call_region(step)

    def _sources(self, node: Node) -> set[Node]:
        return set().union(*(self._roots.get(each, {each}) for each in node.all_input_nodes))

    def _place(self, node: Node) -> None:
        sources = self._sources(node)
        is_lowered = pays_to_lower(node)
        if is_unpacking(node) or (is_lowered and is_free(node)):
            self._roots[node] = sources
            return
        is_update = self._is_update(node)
        if not self._updated.isdisjoint(sources):
            self._close()
        if is_lowered or is_update:
            if self._open and (
                len(self._open) >= _MOST_NODES
                or device_of(next(iter(self._open))) != device_of(node)
            ):
                self._close()
            self._open[node], self._holders[node] = None, self._open
            if is_update:
                self._updated |= {node, node.all_input_nodes[0]}
            return
        if node.op == "output" or is_mutation(node) or any(each in self._open for each in sources):
            self._close()
        self._steps.append(node)

    def _is_update(self, node: Node) -> bool:
        """Whether it copies a value of the open region into an input."""
        if node.target is not torch.ops.aten.copy_.default or len(node.all_input_nodes) != 2:
            return False
        target, source = node.all_input_nodes
        is_near = source in self._open and device_of(source) == device_of(target)
        return (
            is_near
            and target.op == "placeholder"
            and target.meta["val"].dtype == source.meta["val"].dtype
        )

    def _close(self) -> None:
        if self._open:
            self._steps.append(self._open)
        self._open, self._updated = {}, set()

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self.graph.node_copy(node, self._copy)
        return self._copies[node]

    def _call_region(self, members: dict[Node, None]) -> None:
        nodes, pending = set(members), list(members)
        while pending:
            for source in pending.pop().all_input_nodes:
                if source in self._roots and source not in nodes and not is_unpacking(source):
                    nodes.add(source)
                    pending.append(source)
        outputs = [node for node in members if node in self._escaping and not is_mutation(node)]
        device = device_of(next(iter(members)))
        assert device is not None
        region = Region(sorted(nodes, key=self._order.__getitem__), outputs, device)

        def generated_kernels(tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
            return region.run(tensors, numbers)

        given = [node.all_input_nodes[0] if is_unpacking(node) else node for node in region.tensors]
        arguments = tuple(map(self._copy, given)), tuple(map(self._copy, region.numbers))
        call = self.graph.call_function(generated_kernels, arguments)
        for at, node in enumerate(outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (call, at))
        for node in filter(is_mutation, members):
            self._copies[node] = self._copy(node.all_input_nodes[0])


class _Recorder(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_operator = isinstance(target, torch._ops.OperatorBase)
        if is_operator and not getattr(target, "is_view", False):
            plan.record(str(target))
        return target(*args, **kwargs)


def compile_module(module: fx.GraphModule) -> Callable[..., Any]:
    """For a graph of ATen's operators, whose nodes have their traced values."""
    expand_sparse_products(module.graph)
    compiled = fx.GraphModule(module, _Partition(module.graph).graph)
    forward = compiled.forward
    return lambda *inputs: (_Recorder(compiled).run if plan.recording else forward)(*inputs)

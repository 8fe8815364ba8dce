"""A part of an FX graph that runs as generated kernels."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tare._native import TensorGraph, TensorProgram, address_of
from tare.errors import TareError
from tare.torch import kernels
from tare.torch.compiler import plan
from tare.torch.compiler.expression import Expression, Graph, require
from tare.torch.compiler.nodes import (
    apply,
    device_of,
    is_mutation,
    is_unpacking,
    layout_of,
    lower,
    noting_repeats,
)
from tare.torch.handles import matrix_of

# A region keeps programs for so many sets of sizes. Making one again seldom compiles anything.
_MOST_PROGRAMS = 64


def gpu_of(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1


def _packed(graph: Graph, handle: Tensor) -> Expression:
    matrix = Expression(graph, graph.packed_input(matrix_of(handle)), torch.bfloat16)
    return matrix.then(TensorGraph.permute, [1, 0]) if kernels.is_transposed(handle) else matrix


class _Program:
    """A region's kernels, for one set of sizes, strides and numbers."""

    def __init__(self, region: "Region", tensors: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        require(
            all(type(each) in (Tensor, torch.nn.Parameter) for each in tensors), "plain tensors"
        )
        self.graph = graph = Graph()
        values: dict[Node, Any] = dict(zip(region.numbers, numbers, strict=True))
        for node, tensor in zip(region.tensors, tensors, strict=True):
            value = _packed(graph, tensor) if is_unpacking(node) else graph.argument(tensor)
            values[node] = noting_repeats(value, node)
        lower(graph, [node for node in region.nodes if not is_mutation(node)], values)
        self.layouts = []
        for node in region.outputs:
            value = values[node]
            self.layouts.append(
                (value.shape, layout_of(node).dense_strides(value.shape), value.dtype)
            )
            graph.output(value.node, self.layouts[-1][1])
        updates: dict[Any, Any] = {n.args[0]: n.args[1] for n in region.nodes if is_mutation(n)}
        for target, source in updates.items():
            old = values[target]
            graph.update(old.node, values[source].to(old.dtype).broadcast(old.shape).node)
        self.is_updated = [node in updates for node in region.tensors] if updates else []
        self.spans = [kernels.extent_of(each) * each.itemsize for each in tensors]
        self.native = kernels.run(region.gpu, lambda _: TensorProgram(graph, region.gpu >= 0))
        self.workspace_bytes = self.native.workspace_bytes

    def writes_over_another(self, addresses: Sequence[int]) -> bool:
        """Whether an input that is updated may share memory with another."""
        read_end = written_end = 0
        for start, span, is_updated in sorted(
            zip(addresses, self.spans, self.is_updated, strict=True)
        ):
            if span and start < (read_end if is_updated else written_end):
                return True
            read_end = max(read_end, start + span)
            written_end = start + span if is_updated and span else written_end
        return False


class Region:
    """Its mutations are copies into whole inputs. An input that unpacks a matrix is given as that
    matrix's handle."""

    def __init__(self, nodes: list[Node], outputs: list[Node], device: torch.device) -> None:
        self.nodes, self.outputs, self.device, self.gpu = nodes, outputs, device, gpu_of(device)
        own = set(nodes)
        sources = dict.fromkeys(itertools.chain(*(node.all_input_nodes for node in nodes)))
        self.tensors = [node for node in sources if node not in own and device_of(node)]
        self.numbers = [node for node in sources if node not in own and not device_of(node)]
        self._handles = [at for at, node in enumerate(self.tensors) if is_unpacking(node)]
        self._programs: dict[Any, _Program | None] = {}

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        key: list[Any] = [(each.shape, each.stride(), each.dtype, type(each)) for each in tensors]
        addresses = [each.data_ptr() for each in tensors]
        for at in self._handles:
            key.append(kernels.is_transposed(tensors[at]))
            addresses[at] = address_of(matrix_of(tensors[at]))
        program = self._program((*key, repr(numbers)), tensors, numbers)
        if program is None or (program.is_updated and program.writes_over_another(addresses)):
            return self._run_in_pytorch(tensors, numbers)
        if plan.recording:
            plan.record(*(plan.Kernel(**each) for each in program.graph.explain(self.gpu >= 0)))
        device, workspace = self.device, None
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in program.layouts
        ]
        if program.workspace_bytes:
            workspace = torch.empty(program.workspace_bytes, dtype=torch.uint8, device=device)
        written = [each.data_ptr() for each in outputs]
        spare = 0 if workspace is None else workspace.data_ptr()
        kernels.run(self.gpu, program.native.run, addresses, written, spare)
        return outputs

    def _program(self, key: Any, tensors: Sequence[Tensor], numbers: Any) -> _Program | None:
        try:
            return self._programs[key]
        except KeyError:
            pass
        try:
            program = _Program(self, tensors, numbers)
        except TareError as error:
            if error.kind != "input":
                raise
            program = None  # PyTorch has a result for these sizes, or else its own error.
        if len(self._programs) >= _MOST_PROGRAMS:
            self._programs.clear()
        self._programs[key] = program
        return program

    def _run_in_pytorch(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        values = dict(zip(self.tensors + self.numbers, [*tensors, *numbers], strict=True))
        values |= {self.tensors[at]: kernels.unpack(tensors[at]) for at in self._handles}
        for node in self.nodes:
            values[node] = apply(node, values.__getitem__, node.target)
            plan.record(str(node.target))
        return [values[node] for node in self.outputs]

"""A graph divided among the ranks of a torch.distributed group."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tare import _native
from tare.errors import TareError
from tare.sparse import ops, sources
from tare.sparse.matrix import Matrix, partition
from tare.torch.distributed.channel import channel_of
from tare.torch.distributed.functional import differentiable


class PartitionedGraph:
    """This rank's part of a graph, which tare.sparse.nn's layers take in place of the whole.

    All ranks give the same `graph`, as a Matrix or whatever makes one, and then run the same
    layers. Features are the rows of `nodes`, and edges' features those of `edges`. `owners` has
    each node's rank, and by default comes from METIS.

    Boundary features and their gradients travel exactly. With an `error`, only the channels that
    have changed enough do, and none is off by more than that times the largest in its row.
    """

    def __init__(
        self,
        graph: Any,
        num_nodes: int | None = None,
        *,
        error: float = 0.0,
        owners: Any = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        whole = Matrix(graph, None if num_nodes is None else (num_nodes, num_nodes))
        if error:
            _native.ChangeCoder(0, 1, error)
        self._channel = channel = channel_of(group)
        self._error = error
        self._coders: dict[Hashable, list[_native.ChangeCoder]] = {}
        if owners is None:  # METIS's answer may differ between machines.
            owners = torch.from_numpy(partition(whole, channel.size))
            channel.run("broadcast", owners, 0)
        owners = sources.as_indices(sources.on_host(owners)).clip(-1, channel.size).astype(np.int32)
        part = _native.subgraph(whole._native, owners.ravel(), channel.size, channel.rank)
        self.nodes, self.edges = (
            torch.from_numpy(part[key]).long() for key in ("nodes", "positions")
        )
        self.bytes_sent = 0
        self._counts: tuple[list[int], list[int]] = part["send_counts"], part["receive_counts"]

        own, sent = len(self.nodes), part["sent"]
        rows, columns, values = part["entries"]
        values = values.astype(whole._shared.dtype) if len(values) else None
        shape = own, own + sum(part["receive_counts"])
        self.matrix = Matrix(
            sources.Source(shape, rows, columns, values, False, whole._shared.is_edge_list)
        )
        self._selection = Matrix(sources.Source((len(sent), own), np.arange(len(sent)), sent, None))

    def with_halo(self, x: Tensor, key: Hashable) -> Tensor:
        """The rows of this rank's nodes, and then those of `matrix`'s other columns.

        `key` names the place in the model, which sends its changes since it was last there.
        """
        if x.ndim != 2 or len(x) != len(self.nodes):
            raise TareError(
                f"features are {list(x.shape)}; "
                f"expected a row for each of this rank's {len(self.nodes)} nodes"
            )
        there = partial(self._exchange, (key, "features"), *self._counts)
        back = partial(self._exchange, (key, "gradients"), *self._counts[::-1])
        return torch.cat([x, differentiable(self._selection @ x, there, back)])

    def _exchange(
        self, key: Hashable, sent: list[int], received: list[int], rows: Tensor
    ) -> Tensor:
        if not self._error:
            return self._all_to_all(rows, sent, received)
        ranks, width = self._channel.size, rows.shape[1]
        if (key, width) not in self._coders:
            self._coders[key, width] = [
                _native.ChangeCoder(count, width, self._error) for count in (*sent, *received)
            ]
        coders = self._coders[key, width]
        parts = rows.to("cpu", torch.float32).contiguous().split_with_sizes(sent)
        messages = [
            coder.encode(ops.library.rows(part))
            for coder, part in zip(coders[:ranks], parts, strict=True)
        ]
        sizes = [len(message) for message in messages]
        theirs = self._all_to_all(torch.tensor(sizes), [1] * ranks, [1] * ranks).tolist()
        arrived = self._all_to_all(torch.from_numpy(np.concatenate(messages)), sizes, theirs)
        halo = torch.empty(sum(received), width, dtype=torch.float32, device="cpu")
        pieces = arrived.split_with_sizes(theirs), halo.split_with_sizes(received)
        for coder, message, part in zip(coders[ranks:], *pieces, strict=True):
            coder.decode(message.numpy(), ops.library.rows(part))
        return halo.to(rows)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived, width = rows.new_empty(sum(received), *rows.shape[1:]), rows.shape[1:].numel()
        counts = ([count * width for count in side] for side in (sent, received))
        self.bytes_sent += self._channel.run(
            "all_to_all", rows.contiguous(), arrived, *counts
        ).bytes_sent
        return arrived

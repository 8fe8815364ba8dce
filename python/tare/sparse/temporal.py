"""A temporal graph network, which computes each distinct input once and many steps in one pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tare import _native
from tare.errors import TareError
from tare.sparse import sources
from tare.sparse.matrix import Matrix, attention
from tare.sparse.nn import TransformerConv

# The steps of one pass have about so many events, so that their tensors stay in the caches.
_EVENTS_A_PASS = 1024


class _Stream:
    """The events so far. A copy takes them in again."""

    def __init__(self, nodes: int, neighbors: int, log: Any = ()) -> None:
        self._sizes = nodes, neighbors
        self.history = _native.EventHistory(nodes, neighbors)
        self._log: list[tuple[Any, ...]] = []
        for *events, step in log:
            self.advance(events, np.empty(0, np.int64), step)

    def advance(self, events: list[Any], others: Any, step: int) -> dict[str, Any]:
        self._log.append((*(each.copy() for each in events), step))
        return self.history.advance(events[0], events[1], events[2], others, step)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stream, (*self._sizes, self._log)


class TGN(nn.Module):
    """The TGN of Rossi and others.

    It is what PyG makes of TGNMemory, IdentityMessage, LastAggregator, LastNeighborLoader and
    TransformerConv. `gru`, `time_enc` and `conv` load those modules' weights.
    """

    memory: Tensor
    is_current: Tensor  # In training, a node's last message is applied only when it is read.
    features: Tensor  # Of each event so far, with room for more.

    def __init__(
        self,
        num_nodes: int,
        raw_msg_dim: int = 0,
        memory_dim: int = 100,
        time_dim: int = 100,
        out_channels: int = 100,
        heads: int = 2,
        neighbors: int = 10,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if out_channels % heads:
            raise TareError(f"{heads} heads do not divide {out_channels} channels")
        self._stream = _Stream(num_nodes, neighbors)
        self.neighbors = neighbors
        self.time_enc = nn.ModuleDict({"lin": nn.Linear(1, time_dim)})
        self.gru = nn.GRUCell(2 * memory_dim + raw_msg_dim + time_dim, memory_dim)
        edge_dim = time_dim + raw_msg_dim
        self.conv = TransformerConv(
            memory_dim, out_channels // heads, heads, dropout=dropout, edge_dim=edge_dim
        )
        self.register_buffer("memory", torch.zeros(num_nodes, memory_dim), False)
        self.register_buffer("is_current", torch.zeros(num_nodes, 1, dtype=torch.bool), False)
        self.register_buffer("features", torch.zeros(1, raw_msg_dim), False)

    def reset_state(self) -> None:
        """Forgets all events, as before each epoch."""
        self._stream = _Stream(len(self.memory), self.neighbors)
        self.memory.zero_()
        self.is_current.fill_(not self.training)

    def train(self, mode: bool = True) -> "TGN":
        if self.training and not mode:
            with torch.no_grad():
                nodes = torch.arange(len(self.memory), device=self.memory.device)
                self.memory.copy_(self._read(nodes, self._stream.history.latest()))
            self.is_current.fill_(True)
        return super().train(mode)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        src: Any,
        dst: Any,
        t: Any,
        msg: Tensor | None = None,
        others: Any = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Embeds the nodes of these events from earlier ones, and then takes the events in.

        `others` are further nodes, such as negative samples, as [events] or [any, events]. The
        result is [2 + any, events, out_channels]. In evaluation, `batch_size` gives the result of
        one call for each batch of that size.
        """
        ids = [sources.on_host([] if each is None else each) for each in (src, dst, others)]
        src, dst, others = (sources.as_indices(each).astype(np.int64, copy=False) for each in ids)
        t = np.ascontiguousarray(sources.on_host(t), np.float64)
        count, step = len(t), max(len(t), 1) if batch_size is None else batch_size
        msg = self.features.new_empty(count, 0) if msg is None else msg
        shapes = [list(each.shape) for each in (src, dst, t, msg, others)]
        if shapes[:4] != [[count]] * 3 + [[count, self.features.shape[1]]] or (
            others.size and shapes[4][-1] != count
        ):
            raise TareError(
                f"src, dst, t, msg and others are {shapes}; "
                f"expected {count} events of {self.features.shape[1]} features"
            )
        if step < (count if self.training else 1):
            raise TareError(
                f"batch_size is {step}; expected at least 1, and in training a call for each batch"
            )
        others = others.reshape(-1, count) if count else others.reshape(len(others), 0)
        self._stream.history.check(src, dst, t, others.ravel())
        self._keep(msg)
        span = max(_EVENTS_A_PASS // step, 1) * step
        passes = []
        for part in (slice(first, first + span) for first in range(0, max(count, 1), span)):
            plan = self._stream.advance(
                [src[part], dst[part], t[part]], others[:, part].ravel(), step
            )
            states = self._train_states(plan) if self.training else self._run_steps(plan)
            passes.append(self._embed(plan, states).unflatten(0, (2 + len(others), len(t[part]))))  # type: ignore[no-untyped-call]
        return torch.cat(passes, 1) if len(passes) > 1 else passes[0]

    def _keep(self, msg: Tensor) -> None:
        first = self._stream.history.events
        if first + len(msg) > len(self.features):
            with torch.inference_mode(False):
                self.features = functional.pad(self.features, (0, 0, 0, first + len(msg)))
        self.features[first : first + len(msg)] = msg.detach()

    def _tensor(self, array: Any) -> Tensor:
        dtype = self.memory.dtype if array.dtype.kind == "f" else None
        return torch.from_numpy(array).to(self.memory.device, dtype)

    def _encode(self, times: Any) -> Tensor:
        return self.time_enc["lin"](self._tensor(times)[:, None]).cos()  # type: ignore[no-any-return]

    def _gate_weights(self) -> tuple[Tensor, ...]:
        """The GRU's, for the two states and for the rest of a message."""
        states = 2 * self.memory.shape[1]
        return self.gru.weight_ih.split([states, self.gru.input_size - states], 1)  # type: ignore[no-any-return,no-untyped-call]

    def _rest_of(self, events: Any, elapsed: Any) -> Tensor:
        return torch.cat([self.features[self._tensor(events)], self._encode(elapsed)], 1)

    def _next_state(self, own: Tensor, other: Tensor, of_states: Tensor, of_rest: Tensor) -> Tensor:
        """The GRU, whose input's other part has been mapped already."""
        sizes = [2 * own.shape[1], own.shape[1]]
        gates, new = torch.addmm(of_rest, torch.cat([own, other], 1), of_states.T).split(sizes, 1)  # type: ignore[no-untyped-call]
        of_own = functional.linear(own, self.gru.weight_hh, self.gru.bias_hh)
        own_gates, own_new = of_own.split_with_sizes(sizes, 1)
        reset, update = (gates + own_gates).sigmoid().chunk(2, 1)
        return torch.lerp(torch.addcmul(new, reset, own_new).tanh().to(own), own, update.to(own))

    def _read(self, nodes: Tensor, latest: Any) -> Tensor:
        """Their states, with their last messages applied. A node without one gets zeros for it."""
        others, events, elapsed = latest
        has_message = self._tensor(events >= 0)[:, None]
        own = self.memory.index_select(0, nodes)
        other = self.memory.index_select(0, self._tensor(others)).mul_(has_message)
        of_states, of_rest = self._gate_weights()
        rest = torch.where(has_message, self._rest_of(events, elapsed), 0)
        states = self._next_state(
            own, other, of_states, functional.linear(rest, of_rest, self.gru.bias_ih)
        )
        is_current = self.is_current[nodes]
        return torch.where(is_current, own, states) if is_current.any() else states

    def _train_states(self, plan: dict[str, Any]) -> Tensor:
        states = self._read(self._tensor(plan["nodes"]), plan["latest"])
        told = self._tensor(plan["nodes"][plan["updated"]])
        self.memory[told] = states.detach()[self._tensor(plan["updated"])]
        self.is_current[told] = False
        return states

    @torch.no_grad()
    def _run_steps(self, plan: dict[str, Any]) -> Tensor:
        """The table of all the states that the steps read."""
        nodes, starts = self._tensor(plan["nodes"]), plan["step_starts"]
        others, events, elapsed = plan["updates"]
        of_states, of_rest = self._gate_weights()
        rests = functional.linear(self._rest_of(events, elapsed), of_rest, self.gru.bias_ih)
        table = functional.pad(self.memory[nodes], (0, 0, 0, starts[-1]))
        inputs = self._tensor(plan["updated"]), self._tensor(others)
        for step in map(slice, starts, starts[1:]):
            own, other = (table.index_select(0, rows[step]) for rows in inputs)
            table[len(nodes) :][step] = self._next_state(own, other, of_states, rests[step])
        self.memory[nodes] = table[self._tensor(plan["final_rows"])]
        return table

    def _embed(self, plan: dict[str, Any], states: Tensor) -> Tensor:
        conv = self.conv
        assert conv.lin_edge is not None
        rows, ages, events = (
            self._tensor(plan[f"pair_{key}"]) for key in ("rows", "ages", "events")
        )
        of_ages, of_events = conv.lin_edge.weight.split(  # type: ignore[no-untyped-call]
            [self.time_enc["lin"].out_features, self.features.shape[1]], 1
        )
        edges = functional.linear(self._encode(plan["ages"]), of_ages).index_select(0, ages)
        if self.features.shape[1]:
            edges = torch.addmm(edges, self.features[events], of_events.T)
        own = states.index_select(0, self._tensor(plan["seed_rows"]))
        k, v = (
            linear(states).index_select(0, rows).add_(edges)
            for linear in (conv.lin_key, conv.lin_value)
        )
        q, k, v = (each.unflatten(1, (conv.heads, -1)) for each in (conv.lin_query(own), k, v))
        recent = sources.Source((len(q), len(k)), plan["starts"], plan["columns"], None, True, True)
        out = attention(Matrix(recent), q, k, v, dropout=conv.dropout if self.training else 0.0)
        return (out.flatten(1) + conv.lin_skip(own)).index_select(0, self._tensor(plan["seeds"]))  # type: ignore[no-any-return]

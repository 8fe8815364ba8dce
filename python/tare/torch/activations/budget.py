"""Keeps a model's activations within a budget, by the planner's choice for each block."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tare import _native
from tare._native import BlockUse, Holding
from tare.errors import TareError
from tare.torch.activations.held import ActivationReport, Ledger, Saved, Untouched, is_activation
from tare.torch.activations.recompute import BlockCall, Slot
from tare.torch.distributed.moe import Experts
from tare.torch.timing import Clock, size_of


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The members of its outermost ModuleLists and Sequentials."""
    found: list[nn.Module] = []
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        found += [child] if is_member and not isinstance(child, nn.ModuleList) else blocks_of(child)
    return list(dict.fromkeys(found))


class Budget:
    """What lasts from one step of a model to the next."""

    def __init__(self, blocks: int, limit: int, codec: str) -> None:
        self.terms = blocks, limit, codec
        self.limit = limit
        # All that is saved outside the blocks counts as one more, which cannot be recomputed.
        self.planner = _native.ActivationPlanner(blocks + 1, limit)
        self.ledger = Ledger(codec)
        self.calls: weakref.WeakKeyDictionary[BlockCall, None] = weakref.WeakKeyDictionary()
        self.steps = 0

    def make_room(self) -> None:
        """Packs the oldest tensors, and if that is too little, drops the oldest blocks."""
        ledger = self.ledger
        for reference in ledger.ranges.valuerefs() if ledger.live_bytes > self.limit else ():
            if ledger.live_bytes > self.limit and (held := reference()) is not None:
                held.pack()
        for call in list(self.calls) if ledger.live_bytes > self.limit else ():
            if ledger.live_bytes > self.limit and call.may_drop:
                call.drop()


class BudgetedPass:
    """One forward pass of the model, and whatever is saved after it, such as by the loss."""

    def __init__(self, budget: Budget, report: ActivationReport, blocks: int) -> None:
        self._budget, self._report = budget, report
        self._uses = [BlockUse() for _ in range(blocks + 1)]
        self._plan = [Holding.keep] * (blocks + 1)
        self._clock = Clock(torch.device("cpu"), 0)
        self._peak = 0
        self._block = -1
        self._call: BlockCall | None = None
        self.size: _native.BatchSize | None = None

    def save(self, tensor: Tensor) -> Saved | Untouched | Slot:
        saved = self._hold(tensor, is_input=False)
        return saved if self._call is None else self._call.add(tensor, saved)

    def run_block(
        self, index: int, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if self._call is not None or not tensors or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if self.size is None:
            self.size = size_of(tensors[0])
            self._plan = self._budget.planner.plan(self.size)
            self._clock = Clock(tensors[0].device, self._budget.steps)
        use, versions = self._uses[index], [tensor._version for tensor in tensors]
        self._block, use.input_bytes = index, use.input_bytes or 0
        try:
            hold_input = partial(self._hold, is_input=True)
            call = BlockCall(block, forward, (args, kwargs), hold_input, self._hold_again)
            self._call, start = call, self._clock() - use.pack_seconds
            result = forward(*args, **kwargs)
            use.forward_seconds += self._clock() - use.pack_seconds - start
        finally:
            self._block, self._call = -1, None
        # Experts communicate, and the other ranks may have other plans.
        call.may_drop = versions == [tensor._version for tensor in tensors] and not any(
            isinstance(module, Experts) for module in block.modules()
        )
        self._budget.calls[call] = None
        if not call.may_drop:
            call.forget_inputs()
            use.input_bytes = None
        elif self._plan[index] == Holding.recompute:
            call.drop()
        self._report.held_bytes = self._budget.ledger.live_bytes
        return result

    def check(self) -> None:
        """A block that is recomputed needs no more room than it had in the forward pass."""
        if self._peak > self._budget.limit:
            raise TareError(
                f"the budget of {self._budget.limit} bytes cannot be met: this batch's activations"
                f" need {self._peak} bytes, even if they are packed and recomputed"
            )

    def finish(self) -> None:
        if self.size is not None:
            self._budget.planner.observe(self.size, self._uses)
            self._budget.steps += 1
            self._report.plan = [holding.name for holding in self._plan[:-1]]

    def _hold(self, tensor: Tensor, is_input: bool) -> Saved | Untouched:
        if not is_activation(tensor):
            return Untouched(tensor)
        saved, is_new = self._budget.ledger.hold(tensor, exactly=is_input)
        held, use = saved.held, self._uses[self._block]
        if is_input and not held.is_input:
            held.is_input = True
            use.input_bytes = (use.input_bytes or 0) + held.original_bytes
        if not is_input and not held.is_needed:
            held.is_needed = True
            self._report.original_bytes += held.original_bytes
        if is_new:
            use.kept_bytes += held.original_bytes
            if self._plan[self._block] == Holding.pack:
                start = self._clock()
                held.pack()
                use.pack_seconds += self._clock() - start
                use.packed_bytes = (use.packed_bytes or 0) + held.bytes
            self._report.held_bytes = self._settle()
        return saved

    def _hold_again(self, tensor: Tensor) -> Saved:
        saved, _ = self._budget.ledger.hold(tensor)
        self._settle()
        return saved

    def _settle(self) -> int:
        self._budget.make_room()
        live = self._budget.ledger.live_bytes
        self._peak = max(self._peak, live)
        self._report.peak_bytes = max(self._report.peak_bytes, live)
        return live


_budgets: weakref.WeakKeyDictionary[nn.Module, Budget] = weakref.WeakKeyDictionary()


@contextmanager
def within_budget(
    model: nn.Module, limit: int, codec: str, report: ActivationReport
) -> Iterator[Callable[[Tensor], Saved | Untouched | Slot]]:
    """Gives the function that saves a tensor."""
    blocks = blocks_of(model)
    if not blocks:
        raise TareError(f"{type(model).__name__} has no ModuleList or Sequential of blocks")
    if any(getattr(block, "gradient_checkpointing", False) for block in blocks):
        raise TareError("a budget replaces checkpointing: call gradient_checkpointing_disable()")
    if model not in _budgets or _budgets[model].terms != (len(blocks), limit, codec):
        _budgets[model] = Budget(len(blocks), limit, codec)
    new_pass = partial(BudgetedPass, _budgets[model], report, len(blocks))
    current = new_pass()

    def begin_pass(*_: object) -> None:
        nonlocal current
        if current.size is not None:
            current.check()
            current.finish()
            current = new_pass()

    def run_block(*args: Any, **kwargs: Any) -> Any:
        return current.run_block(*args, **kwargs)

    with ExitStack() as stack:
        stack.callback(lambda: current.finish())
        stack.enter_context(model.register_forward_pre_hook(begin_pass))
        for index, block in enumerate(blocks):
            forward = partial(run_block, index, block, block.forward)
            stack.enter_context(_attribute(block, "forward", forward))
        # As transformers' own checkpointing does, since a block would add to the cache twice.
        for config in {id(c): c for m in model.modules() if (c := vars(m).get("config"))}.values():
            if getattr(config, "use_cache", False):
                stack.enter_context(_attribute(config, "use_cache", False))
        yield lambda tensor: current.save(tensor)
        current.check()


@contextmanager
def _attribute(owner: object, name: str, value: object) -> Iterator[None]:
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)

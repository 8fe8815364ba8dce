"""pack_activations."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from tare.core.values import parse_size
from tare.errors import TareError
from tare.torch.activations.budget import within_budget
from tare.torch.activations.held import ActivationReport, Ledger, Saved, Untouched, is_activation

_CODECS = ("lossless", "fp8", "int8", "int4")


def _pack(ledger: Ledger, report: ActivationReport, tensor: Tensor) -> Saved | Untouched:
    if not is_activation(tensor):
        return Untouched(tensor)
    before = ledger.live_bytes
    saved, is_new = ledger.hold(tensor)
    if is_new:
        saved.held.pack()
        report.original_bytes += saved.held.original_bytes
        report.held_bytes += ledger.live_bytes - before
        report.peak_bytes = max(report.peak_bytes, ledger.live_bytes)
    return saved


@contextmanager
def pack_activations(
    codec: str = "lossless", *, model: nn.Module | None = None, budget: int | str | None = None
) -> Iterator[ActivationReport]:
    """Packs the tensors that a forward pass inside it saves. The backward pass may come later.

    With a `budget`, in bytes or as "2GiB", each of `model`'s blocks keeps, packs or recomputes its
    activations, whichever is quickest within it. What is learnt lasts from one step to the next.
    """
    if codec not in _CODECS:
        raise TareError(f"activations are held as {', '.join(_CODECS)}, not as {codec!r}")
    if isinstance(budget, str):
        budget = parse_size("the budget", budget)
    if budget is not None and (not isinstance(budget, int | float) or not 1 <= budget < 2**62):
        raise TareError(f"the budget must be a positive number of bytes, not {budget!r}")
    report = ActivationReport()
    with ExitStack() as stack:
        save: Callable[[Tensor], Any]
        if budget is None:
            save = partial(_pack, Ledger(codec), report)
        elif model is None:
            raise TareError("a budget needs model=, whose blocks it plans")
        else:
            save = stack.enter_context(within_budget(model, int(budget), codec, report))
        stack.enter_context(saved_tensors_hooks(save, lambda saved: saved.tensor()))
        yield report

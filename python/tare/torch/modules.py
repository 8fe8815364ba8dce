"""Packing a module's weights in place."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tare.errors import TareError
from tare.torch import hooks
from tare.torch.tensor import PackedTensor, become, can_pack, pack


@dataclass
class Report:
    """What compress() did. Tied weights count once, under their first name."""

    packed: list[str] = field(default_factory=list)
    dense: dict[str, str] = field(default_factory=dict)
    """Each parameter of two or more dimensions that stayed dense, and why."""
    original_bytes: int = 0
    held_bytes: int = 0
    """Of all parameters, with the metadata and padding of the packed ones."""

    def __str__(self) -> str:
        lines = [
            f"{len(self.packed)} weights packed: parameters hold {self.held_bytes / 1e6:,.1f} MB, "
            f"{self.held_bytes / max(self.original_bytes, 1):.1%} of their dense size"
        ]
        for reason in dict.fromkeys(self.dense.values()):
            first, *others = (name for name, why in self.dense.items() if why == reason)
            more = f" and {len(others)} more" if others else ""
            lines.append(f"dense: {first}{more} ({reason})")
        return "\n".join(lines)


@dataclass
class _Use:
    """One of the places where a module holds a parameter."""

    name: str
    owner: nn.Module
    attribute: str
    parameter: nn.Parameter


def compress(
    module: nn.Module, device: torch.device | str | int | None = None, *, skip: Iterable[str] = ()
) -> Report:
    """Packs the BF16 weights of Linear, Embedding and Conv1D layers, in place and losslessly.

    With a `device` it also moves the module there, packing one weight at a time, so the device
    never holds the dense model. `skip` names submodules or parameters to leave dense.
    """
    if not isinstance(module, nn.Module):
        raise TareError(f"compress() takes a torch.nn.Module, not {type(module).__name__}")
    target = None if device is None else torch.device(device)
    if target is not None and target.type not in ("cpu", "cuda"):
        raise TareError(f"cannot pack weights on device {target}; expected cpu or cuda")
    weights = _weights_of(module)
    skipped = _names_under([skip] if isinstance(skip, str) else skip, weights)
    # Where most is frozen, the rest is what the user trains: adapters, or a new head.
    trainable = sum(_size(uses) for uses in weights if uses[0].parameter.requires_grad)
    adapting = 2 * trainable < sum(map(_size, weights))
    # A large weight needs the most room beside it. That room grows in place, and shrinks on a move.
    weights.sort(key=_size, reverse=target is None)
    reasons: dict[str, str | None] = {}
    while weights:
        uses = weights.pop()
        reason = _why_dense(uses, skipped, adapting) or _pack(uses, target)
        reasons |= {use.name: reason for use in uses}
    if target is not None:
        module.to(target)
    return _report(module, reasons)


def _weights_of(module: nn.Module) -> list[list[_Use]]:
    """The uses of each weight. Parameters are tied if they are one object, or share memory."""
    weights: dict[Any, list[_Use]] = {}
    for name, each in module.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(each):
            raise TareError(f"{name} has no values yet: run the lazy module once first")
        known = type(each) in (nn.Parameter, PackedTensor) and each.layout == torch.strided
        address = each.data_ptr() if known else 0
        key = (address, each.dtype, each.shape, each.stride()) if address else id(each)
        path, _, attribute = name.rpartition(".")
        weights.setdefault(key, []).append(_Use(name, module.get_submodule(path), attribute, each))
    return list(weights.values())


def _size(uses: list[_Use]) -> int:
    return uses[0].parameter.numel()


def _names_under(prefixes: Iterable[str], weights: list[list[_Use]]) -> set[str]:
    names = [use.name for uses in weights for use in uses]
    found = set()
    for prefix in prefixes:
        under = {name for name in names if f"{name}.".startswith(f"{prefix}.")}
        if not under:
            raise TareError(f"skip names {prefix!r}, but the module has no such parameters")
        found |= under
    return found


def _is_conv1d(layer: nn.Module) -> bool:
    """GPT-2's Linear, whose weight is transposed. Models with code of their own often copy it."""
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__)


def _why_dense(uses: list[_Use], skipped: set[str], adapting: bool) -> str | None:
    weight = uses[0].parameter
    layers = [use.owner for use in uses if use.attribute == "weight"]
    if not any(
        isinstance(layer, nn.Linear | nn.Embedding) or _is_conv1d(layer) for layer in layers
    ):
        return "not the weight of a Linear, an Embedding or a Conv1D"
    if any(use.name in skipped for use in uses):
        return "skipped"
    if type(weight) not in (nn.Parameter, PackedTensor):
        return f"a {type(weight).__name__}"
    if weight.dtype != torch.bfloat16:
        return f"{weight.dtype}, not torch.bfloat16"
    if weight.layout != torch.strided or not can_pack(weight, weight.device):
        return f"{weight.layout} {list(weight.shape)} on {weight.device}"
    if any(getattr(layer, "max_norm", None) is not None for layer in layers):
        return "max_norm rewrites it"
    if adapting and weight.requires_grad:
        return "trainable, in a model that is mostly frozen"
    return None


def _pack(uses: list[_Use], device: torch.device | None) -> str | None:
    """Packs a weight, or returns the reason why it stays dense."""
    weight = uses[0].parameter
    if not isinstance(weight, PackedTensor):
        transposed = all(_is_conv1d(use.owner) for use in uses)
        packed = pack(weight, device or weight.device, transposed=transposed)
        if packed.packed_bytes >= weight.nbytes:
            return "packing would not make it smaller"
        for parameter in dict.fromkeys(use.parameter for use in uses):
            _replace(parameter, packed, uses)
    for use in uses:
        hooks.install(use.owner)
    return None


def _replace(parameter: nn.Parameter, packed: Tensor, uses: list[_Use]) -> None:
    try:
        become(parameter, packed)
    except RuntimeError:  # A view or a graph still refers to the dense weight.
        successor = nn.Parameter(packed, parameter.requires_grad)
        vars(successor).update(vars(parameter))
        vars(parameter)["_tare_replaced"] = True
        for use in uses:
            if use.parameter is parameter:
                setattr(use.owner, use.attribute, successor)


def _report(module: nn.Module, reasons: dict[str, str | None]) -> Report:
    report = Report()
    for first, *_ in _weights_of(module):
        name, parameter = first.name, first.parameter
        size = parameter.numel() * parameter.element_size()
        report.original_bytes += size
        if isinstance(parameter, PackedTensor):
            report.packed.append(name)
            size = parameter.packed_bytes
        elif parameter.dim() > 1:
            report.dense[name] = str(reasons[name])
        report.held_bytes += size
    return report

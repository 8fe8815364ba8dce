"""What a module that holds a packed weight does differently, and what optimisers do."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tare.errors import TareError
from tare.torch.functions import CANNOT_TRAIN
from tare.torch.tensor import PackedTensor, become, can_pack, pack, warn_of_unpacking


def install(owner: nn.Module) -> None:
    if _unpack_state not in owner._state_dict_hooks.values():
        owner.register_state_dict_post_hook(_unpack_state)  # type: ignore[no-untyped-call]
        owner.register_load_state_dict_pre_hook(_pack_state)  # type: ignore[no-untyped-call]
        vars(owner)["_apply"] = _Apply(owner)


class _Apply:
    """Module._apply, which is behind .to(). PyTorch's refuses tensor subclasses once compiled."""

    def __init__(self, owner: nn.Module) -> None:
        self.owner = weakref.ref(owner)  # A cycle would put off freeing the weights.

    def __reduce__(self) -> Any:
        return _Apply, (self.owner(),)

    def __call__(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        owner: Any = self.owner()
        held = owner._parameters
        packed = {name: each for name, each in held.items() if isinstance(each, PackedTensor)}
        for each in packed.values():
            with torch.no_grad():
                converted = convert(each)
                compute_dtype = convert(each.handle.new_empty(0, dtype=each.compute_dtype)).dtype
            if converted is not each:
                warn_of_unpacking(converted)
                become(each, converted)
            if isinstance(each, PackedTensor):
                each.compute_dtype = compute_dtype
        held.update(dict.fromkeys(packed))
        try:
            return type(owner)._apply(owner, convert, recurse)  # type: ignore[no-any-return]
        finally:
            held.update(packed)


def _unpack_state(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """On the host, since a GPU may have no room. Tied weights give one tensor, as savers expect."""
    for name, parameter in module._parameters.items():
        key = prefix + name
        if not isinstance(state.get(key), PackedTensor) or state[key] is parameter:  # keep_vars
            continue
        notes = vars(state[key].handle.untyped_storage())
        earlier_key, earlier = notes.get("unpacked", (None, None))
        if earlier_key in state and state[earlier_key] is earlier():
            state[key] = state[earlier_key]
        else:
            state[key] = state[key].unpack().cpu()
            notes["unpacked"] = key, weakref.ref(state[key])


def _pack_state(module: nn.Module, state: dict[str, Any], prefix: str, notes: Any, *_: Any) -> None:
    """With assign=True the state's tensors take the weights' places. `state` is PyTorch's copy."""
    for name, parameter in module._parameters.items():
        value = state.get(prefix + name)
        if not notes.get("assign_to_params_buffers") or not isinstance(parameter, PackedTensor):
            continue
        if not isinstance(value, Tensor) or isinstance(value, PackedTensor):
            continue
        if type(value) in (Tensor, nn.Parameter) and can_pack(value, value.device):
            state[prefix + name] = pack(
                value, value.device, transposed=parameter.is_held_transposed
            )
        else:
            warn_of_unpacking(value)


def _refuse_to_train(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A packed weight gets no gradient, which an optimiser would pass over in silence."""
    for group in optimizer.param_groups:
        for each in group["params"]:
            is_packed = isinstance(each, PackedTensor) or hasattr(each, "_tare_replaced")
            if is_packed and each.requires_grad:
                raise TareError(CANNOT_TRAIN)


register_optimizer_step_pre_hook(_refuse_to_train)

"""torch.compile(backend="tare"). PyTorch finds it by its entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tare.errors import TareError
from tare.torch.compiler.decompositions import decompositions
from tare.torch.compiler.partition import compile_module


def _compile(module: fx.GraphModule, _: Sequence[Any]) -> Any:
    return make_boxed_func(compile_module(module))


def backend(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    if settings:
        raise TareError(f"the backend takes no mode or options, but was given {settings}")
    # The partition has the backward pass compute again what is cheaper to compute than to keep.
    return aot_autograd(
        fw_compiler=_compile,
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(module, inputs)

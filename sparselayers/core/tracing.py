"""Tell tensors that hold real data from the stand-ins of torch's tracers and transforms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def holds_data(tensor: Tensor) -> bool:
    """Whether the tensor's memory exists and means what it says."""
    return (
        type(tensor) in _PLAIN_TYPES
        and torch._C._has_storage(tensor)
        and not (tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())
        and not torch._is_functional_tensor(tensor)
    )


def is_plain_call(first: Tensor, second: Tensor, third: Tensor | None) -> bool:
    """Whether code may read these operands' memory, since it is real and nobody is watching."""
    return (
        not is_observed()
        and holds_data(first)
        and holds_data(second)
        and (third is None or holds_data(third))
    )


def is_observed() -> bool:
    """Whether a tracer, transform or dispatch mode expects to see every operation."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
    )


def without_grad_wrappers(indices: Tensor) -> Tensor:
    """Inside torch.func.grad even an integer tensor is a wrapper with no memory of its own."""
    while torch._C._functorch.is_gradtrackingtensor(indices):
        indices = torch._C._functorch.get_unwrapped(indices)
    return indices


@contextlib.contextmanager
def lasting_tensors() -> Iterator[None]:
    """Make ordinary tensors, fit for a cache, whatever mode the caller is in."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if torch._C._are_functorch_transforms_active():
            stack.enter_context(torch._C._DisableFuncTorch())
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        yield

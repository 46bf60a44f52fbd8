"""Move a live parameter's entries, and with them its gradient and optimizer state."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.optimizer_state import check_movable, moved_state, note_moved, optimizers_of

Move = Callable[[Tensor], Tensor]
# Each is called with a parameter whose entries are about to move, and raises if they must not.
move_checks: list[Callable[[Tensor], None]] = []
# Each is called with a parameter whose entries have just moved. DDP must rebuild its buckets then.
resize_listeners: list[Callable[[nn.Parameter], None]] = []


def check_can_move(parameter: Tensor, optimizers: Iterable[Optimizer] = ()) -> None:
    """Raise what `move_entries` would, so that a caller can ask before it changes anything."""
    if hasattr(parameter, "device_mesh"):
        refuse_sharded()
    for check in move_checks:
        check(parameter)
    check_movable(parameter, optimizers_of(parameter, optimizers))


def move_entries(
    parameter: nn.Parameter,
    move: Move,
    data: Tensor | None = None,
    optimizers: Iterable[Optimizer] = (),
    *,
    in_place: bool = False,
) -> None:
    """Replace the parameter's data, gradient and optimizer state by `move` of each.

    `data`, if given, replaces the moved data and is not copied. The Parameter stays the same
    object, so optimizers, schedulers and hooks go on working. `in_place` says that every entry
    keeps its meaning, so that the parameter can keep its memory too.
    """
    optimizers = optimizers_of(parameter, optimizers)
    check_can_move(parameter, optimizers)
    with lasting_tensors(), torch.no_grad():
        data = move(parameter.detach()) if data is None else data
        grad = parameter.grad
        if grad is not None:
            grad = move(grad.to_dense()).to_sparse() if grad.is_sparse else move(grad)
        states = [moved_state(parameter, optimizer, move, data.dim()) for optimizer in optimizers]
        data = data.clone() if data.is_inference() else data.contiguous()
        if (data.dtype, data.device) != (parameter.dtype, parameter.device):
            raise ValueError(
                f"expected values of {parameter.dtype} on {parameter.device}, "
                f"got {data.dtype} on {data.device}."
            )
        parameter.grad = None
        if in_place:
            parameter.copy_(data)
        else:
            _replace_data(parameter, data)
        parameter.grad = grad
    for optimizer, state in zip(optimizers, states, strict=True):
        if parameter in optimizer.state:
            optimizer.state[parameter] = state
    note_moved(parameter)
    if not in_place:
        for listener in resize_listeners:
            listener(parameter)


def move_from(sources: Tensor) -> Move:
    """Entry i continues entry `sources[i]`, or starts at zero where that is -1."""
    is_new, sources = sources < 0, sources.clamp(min=0)

    def move(tensor: Tensor) -> Tensor:
        if tensor.numel() == 0:
            return tensor.new_zeros(sources.shape)
        moved = tensor.index_select(0, sources.to(tensor.device))
        return moved.masked_fill_(is_new.to(tensor.device), 0)

    return move


def refuse_sharded() -> NoReturn:
    raise RuntimeError(
        "a weight that is sharded by FSDP2 or tensor parallelism cannot change its pattern. "
        "Prune, or load the sparse weights, before sharding."
    )


def _replace_data(parameter: Tensor, data: Tensor) -> None:
    _retire_graphs(parameter)
    # Assigning to .data would leave the old shape in a graph that is still alive, and copying
    # would put these values beside the old indices in a state dict taken earlier.
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        parameter.set_(data)  # type: ignore[call-overload]


def _retire_graphs(parameter: Tensor) -> None:
    """An earlier forward's gradient would land, unnoticed, on the wrong entries."""

    def refuse(gradients: object) -> NoReturn:
        raise RuntimeError(
            "a sparse layer's pattern changed between this forward and its backward. "
            "Prune after optimizer.step()."
        )

    if parameter.requires_grad and not parameter.is_inference():
        with torch.enable_grad():
            get_gradient_edge(parameter).node.register_prehook(refuse)

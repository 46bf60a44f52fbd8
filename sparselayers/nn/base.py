"""What every sparse layer shares: a pattern, its values, and their life cycle."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.core.matrix import SparseMatrix, check_values
from sparselayers.core.pattern import (
    SparsityPattern,
    is_stand_in,
    pattern_of,
    retire,
    stand_in,
    trusted_pattern,
    verify,
)
from sparselayers.core.positions import random_pattern, sources_between
from sparselayers.core.validation import as_matrix_shape, check_value_dtype, nnz_for
from sparselayers.nn.lazy_weight import LazyWeight
from sparselayers.nn.optimizer_state import was_moved
from sparselayers.nn.rewire import move_entries, move_from, refuse_sharded
from sparselayers.ops.backends import AUTO

INDEX_KEYS = ("crow_indices", "col_indices")
_UNSET = -1
# Each is called when a layer takes a pattern: on creation, conversion, unpickling and pruning.
install_listeners: list[Callable[[], None]] = []
# Each is called with a layer whose values are about to be drawn, and may give it another pattern.
reset_listeners: list[Callable[[SparseLayer], None]] = []


class SparseLayer(nn.Module):
    """A module with one sparse matrix: the parameter `values` and two index buffers."""

    values: nn.Parameter
    crow_indices: Tensor
    col_indices: Tensor
    _shape: tuple[int, int]
    _pattern: SparsityPattern | None  # None while the buffers hold no checked indices
    _backend: str = AUTO  # sl.tune's choice

    def __init__(
        self,
        shape: tuple[int, int],
        sparsity: float,
        pattern: SparsityPattern | None,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        """Take `pattern`, or else draw one. The values are left for `reset_parameters`."""
        super().__init__()
        self._shape = as_matrix_shape(shape)
        if pattern is not None and not isinstance(pattern, SparsityPattern):
            raise TypeError(f"expected a SparsityPattern, got {type(pattern).__name__}.")
        if device is None and pattern is not None and pattern.device.type != "cpu":
            device = pattern.device
        like = torch.empty(0, device=device, dtype=dtype)
        check_value_dtype("dtype", like.dtype)
        if pattern is None:
            pattern = random_pattern(shape, nnz_for(shape[0] * shape[1], sparsity), like.device)
        else:
            self._check_shape(pattern)
            pattern = _private_copy(pattern.to(like.device))
        self.values = nn.Parameter(like.new_empty(pattern.nnz))
        for key in INDEX_KEYS:
            self.register_buffer(key, None)
        self._install(pattern)

    @property
    def pattern(self) -> SparsityPattern:
        if torch.compiler.is_compiling():
            return stand_in(self.crow_indices, self.col_indices, self._shape)
        buffers: dict[str, Any] = self._buffers
        crow, col, own = buffers["crow_indices"], buffers["col_indices"], self._pattern
        if own is not None and own._crow is crow and own._col is col:
            return own
        # Something else stands in the buffers, as under torch.func.functional_call.
        try:
            return pattern_of(crow, col, self._shape)
        except ValueError:
            if self._indices_are_unset():
                raise ValueError(
                    f"this {type(self).__name__} was built on the meta device and has no pattern "
                    "yet. Load a state dict, or call reset_parameters()."
                ) from None
            raise

    @property
    def nnz(self) -> int:
        return self.col_indices.shape[0]

    @property
    def sparsity(self) -> float:
        numel = self._shape[0] * self._shape[1]
        return 1 - self.nnz / numel if numel else 0.0

    @property
    def weight(self) -> Tensor:
        """A read-only stand-in for the stock module's weight."""
        return self._dense_weight() if torch.compiler.is_compiling() else LazyWeight(self)

    def to_dense(self) -> Tensor:
        """The weight as an ordinary tensor, through which gradients reach `values`."""
        return self._matrix().to_dense()

    def to_scipy(self) -> Any:
        """A copy of the weight as a SciPy CSR array."""
        return self._matrix().to_scipy()

    def reset_parameters(self) -> None:
        """Subclasses draw the values. The pattern is drawn only if the layer has none."""
        if self._indices_are_unset():
            self._install(random_pattern(self._shape, self.nnz, self.col_indices.device))
        for listener in reset_listeners:
            listener(self)

    def _rewire(
        self,
        pattern: SparsityPattern,
        values: Tensor | None = None,
        *,
        sources: Tensor | None = None,
        optimizers: Iterable[Optimizer] = (),
    ) -> None:
        """Change the pattern of a live layer, which then owns `pattern` and `values`.

        Values, gradient and optimizer state stay with their position, and start at zero at a new
        one. A caller that knows better gives `sources`: for each entry the old one that it
        continues, or -1. `values` overrides the values.
        """
        if self._is_sharded():
            refuse_sharded()
        self._check_shape(pattern)
        if values is not None:
            check_values(pattern, values)
            values = values.detach().to(self.values.dtype)
        if sources is None:
            sources = sources_between(self.pattern, pattern)
        elif sources.shape != (pattern.nnz,):
            raise ValueError(f"expected {pattern.nnz} sources, got shape {tuple(sources.shape)}.")
        # Ranks must agree on whether a pattern changed, even if only some are told to keep it.
        stays = pattern == self.pattern
        move_entries(self.values, move_from(sources), values, optimizers, in_place=stays)
        if pattern.nnz != self.nnz:
            self._backend = AUTO
        if not stays:
            self._install(pattern)

    def _install(self, pattern: SparsityPattern) -> None:
        if (former := vars(self).get("_pattern")) is not None:
            retire(former, self._refuse_former_pattern)
        self._pattern = pattern
        self._buffers.update(crow_indices=pattern.crow_indices, col_indices=pattern.col_indices)
        for listener in install_listeners:
            listener()

    def _refuse_former_pattern(self, pattern: SparsityPattern, values: Tensor) -> None:
        # Under torch.func.functional_call, other values than the layer's own stand in its place.
        is_own = values is self._parameters.get("values") and was_moved(values)
        if is_own and pattern != self._pattern:
            raise RuntimeError(
                "these indices were taken from a sparse layer, as by torch.export, whose pattern "
                "has changed since, so its values no longer belong to them. Take them again, or "
                "from a copy.deepcopy of the layer."
            )

    def _parameter(self, name: str) -> Any:
        """`getattr`, without the failed lookup that precedes each call of nn.Module's."""
        parameters = self._parameters
        return parameters[name] if name in parameters else getattr(self, name)

    def _is_sharded(self) -> bool:
        # After a forward, FSDP2 may leave whole values in place of the shard.
        return hasattr(self.values, "device_mesh") or hasattr(self, "_is_fsdp_managed_module")

    def _check_shape(self, pattern: SparsityPattern) -> None:
        if pattern.shape != self._shape:
            raise ValueError(f"expected a pattern of shape {self._shape}, got {pattern.shape}.")

    def _indices_are_unset(self) -> bool:
        crow = self.crow_indices
        return self._pattern is None and not crow.is_meta and bool((crow == _UNSET).all())

    def _matrix(self) -> SparseMatrix:
        return SparseMatrix(self.pattern, self.values)

    def _weight_shape(self) -> tuple[int, ...]:
        return self._shape

    def _logical_shape(self) -> tuple[int, ...]:
        """The shape of `to_dense()`: (out, in) also for a layer that was a Conv1D."""
        shape = self._weight_shape()
        return self._shape if len(shape) == 2 else shape

    def _dense_weight(self) -> Tensor:
        """The weight as the stock module lays it out."""
        return self.to_dense()

    def _stand_in_for(self, function: Callable[..., Any]) -> Callable[..., Tensor] | None:
        """What computes `function(input, self.weight, ...)` sparsely, given all but the weight."""
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(
                f"a {type(self).__name__} has no weight to assign or tie. Set its .values, or "
                "make a new layer with from_dense."
            )
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Indices follow a change of device, and nothing else: .type() would cast them."""
        before = (self.values.device, self.values.dtype)
        device = fn(self.col_indices.new_empty(0)).device
        moves = device != self.col_indices.device
        has_data = not self.col_indices.is_meta and not self._indices_are_unset()
        moved = self.pattern.to(device) if moves and has_data else None
        with self._indices_hidden():
            super()._apply(fn, recurse)
        if moved is not None:
            self._install(moved)
        elif moves:
            self._pattern = None
            for key in INDEX_KEYS:
                self._buffers[key] = torch.full_like(getattr(self, key), _UNSET, device=device)
        if before != (self.values.device, self.values.dtype):
            self._backend = AUTO
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self._pattern is not None:
            verify(self._pattern)
        return {**super().__getstate__(), "_pattern": None, "_backend": AUTO}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers = dict(self._buffers)  # a shallow copy shares the original's
        if not self.col_indices.is_meta and not self._indices_are_unset():
            self._install(SparsityPattern(self.crow_indices, self.col_indices, self._shape))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._pattern is not None:
            verify(self._pattern)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # The indices tell only the number of rows.
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})["shape"] = self._logical_shape()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + key for key in ("values", *INDEX_KEYS)]
        absent = [key for key in keys if key not in state_dict]
        if 0 < len(absent) < len(keys):
            # Values without their indices would land on another pattern's positions.
            missing_keys.extend(absent)
            error_msgs.append(f"{', '.join(keys)} load only together; {absent[0]} is missing.")
            return
        if absent:
            missing_keys.extend(keys[1:])
        else:
            try:
                shape = self._logical_shape()
                if (saved := tuple(local_metadata.get("shape", shape))) != shape:
                    raise ValueError(
                        f"expected a weight of shape {shape}, got one saved as {saved}."
                    )
                assign = local_metadata.get("assign_to_params_buffers", False)
                self._load_pattern(state_dict, prefix, assign)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"While loading {keys[0]}: {error}")
                return
        rest = {key: value for key, value in state_dict.items() if key not in keys[1:]}
        with self._indices_hidden():
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )

    def _load_pattern(self, state_dict: dict[str, Any], prefix: str, assign: bool) -> None:
        """Check all of this layer's saved state, then take its pattern."""
        crow, col = (state_dict[prefix + key] for key in INDEX_KEYS)
        pattern = SparsityPattern(crow, col, self._shape)
        for name, own in self.named_parameters(recurse=False):
            saved = state_dict.get(prefix + name, own)
            shape = (pattern.nnz,) if name == "values" else tuple(own.shape)
            if not isinstance(saved, Tensor) or saved.shape != shape:
                found = tuple(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
                raise ValueError(f"expected {name} of shape {shape}, got {found}.")
            lacks_data = saved.is_meta and not (own.is_meta or assign)
            if lacks_data or saved.layout != torch.strided or not saved.is_floating_point():
                raise ValueError(
                    f"expected {name} to be an ordinary tensor that holds floats, "
                    f"got {saved.dtype} in layout {saved.layout} on {saved.device}."
                )
        if assign:
            self._take(pattern.to(state_dict[prefix + "values"].device))
            return
        pattern = pattern.to(self.values.device)
        try:
            is_same = not is_stand_in(pattern) and pattern == self._checked_pattern()
        except (ValueError, RuntimeError):  # no pattern yet, or a damaged one, which loading mends
            self._take(pattern)
            return
        if is_same:
            return
        if is_stand_in(pattern) or self._is_sharded():
            self._take(pattern)
        else:
            self._rewire(pattern)

    def _checked_pattern(self) -> SparsityPattern:
        verify(self.pattern)
        return self.pattern

    def _take(self, pattern: SparsityPattern) -> None:
        """Take a pattern that has no relation to the present one, ahead of its values."""
        if pattern.nnz != self.values.numel():
            if self._is_sharded():
                refuse_sharded()
            self._backend = AUTO
            move_entries(self.values, lambda tensor: tensor.new_zeros(pattern.nnz))
        self._install(pattern)

    @contextlib.contextmanager
    def _indices_hidden(self) -> Iterator[None]:
        """Keep nn.Module from casting or overwriting the index buffers."""
        indices = {key: self._buffers[key] for key in INDEX_KEYS}
        self._buffers.update(dict.fromkeys(INDEX_KEYS))
        try:
            yield
        finally:
            self._buffers.update(indices)


def _private_copy(pattern: SparsityPattern) -> SparsityPattern:
    """Buffers get written to, by DDP for one, so no two layers may share theirs."""
    verify(pattern)
    return trusted_pattern(pattern.crow_indices, pattern.col_indices, pattern.shape)

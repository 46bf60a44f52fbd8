"""SparsityPattern: the validated, immutable positions of a sparse matrix's entries."""

from __future__ import annotations

import math
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparselayers.core import caching
from sparselayers.core.caching import reused
from sparselayers.core.indexing import spread
from sparselayers.core.torch_compat import (
    assert_async,
    holds_data,
    lasting_tensors,
    version_of,
    without_grad_wrappers,
)
from sparselayers.core.validation import (
    as_index_vector,
    as_matrix_shape,
    as_size,
    assert_csr,
    check_csr,
    check_range,
)

_Derived = TypeVar("_Derived")

# An op receives bare tensors. These lead from their storage back to the pattern and its caches.
# An owner goes by its row offsets, since the parts of a stack may share their columns' storage.
_owners = WeakIdKeyDictionary()
_private_copies = WeakIdKeyDictionary()
# For indices that a layer has given up, its check of the values that they are used with.
_retired = WeakIdKeyDictionary()
_kept_for_replays: list[Tensor] = []  # for good, since nothing tells when the last graph is gone
_UNREAD = -1  # the checksum of indices that the host has not seen


class SparsityPattern:
    """CSR indices: row r holds the columns `col_indices[crow_indices[r]:crow_indices[r + 1]]`.

    The indices are checked and copied. Columns must rise within a row; `sl.as_sparse` takes
    them in any order. They are kept as int32 where that fits, and must not be written to.
    `shape` is (rows, columns).

    >>> sl.SparsityPattern([0, 1, 2], [3, 0], shape=(2, 4)).sparsity
    0.75
    """

    _crow: Tensor
    _col: Tensor
    _shape: tuple[int, int]
    _checksum = 0
    _digest: Tensor | None = None  # stands for the checksum away from the CPU
    _versions: tuple[int, int]
    _derived: dict[Hashable, Any]
    _check_values: weakref.WeakMethod[Any] | None = None  # set by `retire`
    _is_stand_in = False  # its indices have no data to check
    _is_short_lived = False  # made for one call, so a backend should spend little on planning it
    _is_private = False  # on a device, and out of any user's reach, so it needs no checks
    _is_captured = False  # by a CUDA graph

    def __init__(self, crow_indices: Any, col_indices: Any, shape: Sequence[int]) -> None:
        shape = as_matrix_shape(shape)
        with lasting_tensors():
            crow = without_grad_wrappers(as_index_vector("crow_indices", crow_indices))
            col = without_grad_wrappers(as_index_vector("col_indices", col_indices))
            if crow.is_meta or col.is_meta:
                raise ValueError("expected indices that hold data, got tensors on device meta.")
            check_csr(crow, col, shape)
            self._own(crow, col, shape)

    @staticmethod
    def from_edges(rows: Any, cols: Any, shape: Sequence[int]) -> SparsityPattern:
        """The positions (`rows[i]`, `cols[i]`), in any order. A repeat counts once."""
        shape = as_matrix_shape(shape)
        rows, cols = as_index_vector("rows", rows), as_index_vector("cols", cols)
        if rows.shape != cols.shape:
            raise ValueError(f"expected as many rows as cols, got {len(rows)} and {len(cols)}.")
        check_range("row indices", rows, shape[0])
        check_range("column indices", cols, shape[1])
        return pattern_at(torch.unique(rows.long() * shape[1] + cols), shape)

    @staticmethod
    def from_mask(mask: Tensor) -> SparsityPattern:
        """The positions where a 2-D boolean tensor is True."""
        if not isinstance(mask, Tensor) or (mask.dtype, mask.layout) != (torch.bool, torch.strided):
            got = f"{mask.dtype} in {mask.layout}" if isinstance(mask, Tensor) else type(mask)
            raise TypeError(f"expected a dense boolean tensor, such as `x != 0`, got {got}.")
        return pattern_at(mask.reshape(-1).nonzero().squeeze(1), as_matrix_shape(tuple(mask.shape)))

    @staticmethod
    def window(n: int, radius: int, global_tokens: int = 0) -> SparsityPattern:
        """Each of `n` tokens sees those up to `radius` away, and the first `global_tokens`.

        Those see every token, as in Longformer (Beltagy et al. 2020).
        """
        n, first = as_size("n", n), min(as_size("global_tokens", global_tokens), n)
        token = torch.arange(n, device="cpu")
        reach = torch.where(token < first, n, min(as_size("radius", radius), n))
        low, high = (token - reach).clamp(min=first), (token + reach + 1).clamp(max=n)
        # A row is two runs of columns: the global tokens, and the rest of its window.
        starts = torch.stack([0 * low, low], 1).flatten()
        lengths = torch.stack([0 * low + first, high - low], 1).flatten()
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        return trusted_pattern(offsets[::2], spread(starts, lengths, offsets[:-1], None), (n, n))

    def _own(
        self, crow: Tensor, col: Tensor, shape: tuple[int, int], *, copies_col: bool = True
    ) -> None:
        """Take the indices and note what they hold, so that a later write to them shows."""
        dtype, packed = index_dtype(shape, col.numel()), torch.contiguous_format
        self._crow = crow.to(dtype, copy=True, memory_format=packed)
        self._col = col.to(dtype, copy=copies_col, memory_format=packed).contiguous()
        self._shape, self._derived = shape, {}
        self._versions = (version_of(self._crow), version_of(self._col))
        self._checksum = self._current_checksum() if self._col.is_cpu else _UNREAD
        self._is_private = self._is_private or caching.is_capturing(self._col)
        if not (self._col.is_cpu or self._is_private):
            self._digest = self._current_digest()
        _owners[self._crow.untyped_storage()] = weakref.ref(self)

    @property
    def crow_indices(self) -> Tensor:
        return self._crow

    @property
    def col_indices(self) -> Tensor:
        return self._col

    @property
    def row_indices(self) -> Tensor:
        """Each entry's row, as int64. They are computed at each use."""
        return row_indices(self)

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def nnz(self) -> int:
        return self._col.numel()

    @property
    def sparsity(self) -> float:
        numel = self._shape[0] * self._shape[1]
        return 1 - self.nnz / numel if numel else 0.0

    @property
    def device(self) -> torch.device:
        return self._col.device

    def to(self, device: torch.device | str | int) -> SparsityPattern:
        """This pattern on `device`."""
        if self._col.new_empty(0, device=device).device == self.device:
            return self
        verify(self)
        return trusted_pattern(self._crow.to(device), self._col.to(device), self._shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SparsityPattern):
            return NotImplemented
        return self is other or (
            self._shape == other._shape
            and torch.equal(self._crow, other._crow.to(self.device))
            and torch.equal(self._col, other._col.to(self.device))
        )

    def __hash__(self) -> int:
        return hash((self._shape, self.nnz))

    def __reduce__(self) -> tuple[Any, ...]:
        verify(self)
        rebuild = stand_in if self._is_stand_in else SparsityPattern
        return rebuild, (self._crow, self._col, self._shape)

    def __repr__(self) -> str:
        return f"SparsityPattern(shape={self._shape}, nnz={self.nnz})"

    def _current_checksum(self) -> int:
        checksum = 0
        with lasting_tensors():
            for indices in (self._crow, self._col):
                checksum = zlib.crc32(indices.detach().cpu().contiguous().numpy().data, checksum)
        return checksum

    def _current_digest(self) -> Tensor:
        with lasting_tensors():
            return _digest_of(self._crow, self._col, index_dtype(self._shape, self.nnz))

    def _is_intact(self) -> bool:
        if self._digest is None:
            return self._is_private or self._current_checksum() == self._checksum
        with lasting_tensors():
            return torch.equal(self._current_digest().to(self._digest.device), self._digest)


def _digest_of(crow: Tensor, col: Tensor, dtype: torch.dtype) -> Tensor:
    """A checksum of indices that their device computes and compares without the host.

    It is about 2√n numbers: each tensor is folded into a square, whose columns are summed.
    It takes one pass and no large temporary. Only changes that cancel within a column escape it.
    """
    parts = []
    for indices in (crow.to(dtype), col.to(dtype)):
        # Odd, so that the rows of an N:M or block pattern do not line up with the square's.
        width = math.isqrt(indices.numel()) | 1
        whole = indices.numel() // width * width
        parts += [indices[:whole].reshape(-1, width).sum(0, dtype=dtype), indices[whole:]]
    return torch.cat(parts)


def index_dtype(shape: tuple[int, int], nnz: int) -> torch.dtype:
    return torch.int32 if max(*shape, nnz) < 2**31 else torch.int64


def trusted_pattern(crow: Tensor, col: Tensor, shape: tuple[int, int]) -> SparsityPattern:
    """A pattern of its own copy of indices that are valid by construction."""
    if torch.compiler.is_compiling():
        return stand_in(crow, col, shape)
    crow, col = without_grad_wrappers(crow), without_grad_wrappers(col)
    if not holds_data(crow, col):
        return stand_in(crow, col, shape)
    pattern = object.__new__(SparsityPattern)
    with lasting_tensors():
        pattern._own(crow, col, shape)
    return pattern


def pattern_at(positions: Tensor, shape: tuple[int, int]) -> SparsityPattern:
    """The pattern of `positions`, which must rise strictly and lie within `shape`."""
    row_starts = torch.arange(shape[0] + 1, device=positions.device) * shape[1]
    crow = torch.searchsorted(positions, row_starts)
    return trusted_pattern(crow, positions % max(shape[1], 1), shape)


def row_indices(pattern: SparsityPattern) -> Tensor:
    """Each entry's row, as int64."""
    verify_for_kernel(pattern)
    return torch.repeat_interleave(pattern.crow_indices.diff().long(), output_size=pattern.nnz)


def borrowed_pattern(
    crow: Tensor, col: Tensor, shape: tuple[int, int], *, is_private: bool = False
) -> SparsityPattern:
    """`trusted_pattern`, but away from the CPU it shares the memory of `col`.

    A private one is never handed to a user, so it is never checked.
    """
    if col.is_cpu or torch.compiler.is_compiling() or not holds_data(crow, col):
        return trusted_pattern(crow, col, shape)
    pattern = object.__new__(SparsityPattern)
    pattern._is_private = is_private
    with lasting_tensors():
        pattern._own(crow, col, shape, copies_col=col.is_inference())
    return pattern


def stand_in(crow: Tensor, col: Tensor, shape: tuple[int, int]) -> SparsityPattern:
    """A pattern of traced, batched or meta indices. The ops check the real ones when they run."""
    pattern = object.__new__(SparsityPattern)
    pattern._crow, pattern._col, pattern._shape = crow, col, shape
    pattern._is_stand_in = True
    return pattern


def pattern_of(crow: Tensor, col: Tensor, shape: tuple[int, int]) -> SparsityPattern:
    """The pattern that these tensors belong to, or else a checked copy that is made once."""
    crow, col = without_grad_wrappers(crow), without_grad_wrappers(col)
    if not holds_data(crow, col):
        return stand_in(crow, col, shape)
    storage, known = col.untyped_storage(), _owners.get(crow.untyped_storage())
    owner: SparsityPattern | None = known and known()
    with lasting_tensors():
        if owner is not None and owner.shape == shape:
            pairs = (owner._crow, crow), (owner._col, col)
            if all(own.dtype == given.dtype and own.is_set_to(given) for own, given in pairs):
                return owner
        if caching.is_capturing(col):  # each replay may find other indices here
            assert_csr(crow, col, shape)
            return borrowed_pattern(crow, col, shape)
        # The members of an ensemble have their indices side by side in one storage.
        copies: dict[int, SparsityPattern] = _private_copies.setdefault(storage, {})
        offset = int(col.storage_offset())
        copy = copies.get(offset)
        if copy is None or copy.shape != shape or not _equals(copy, crow, col):
            copy = caching.built_to_last(lambda: SparsityPattern(crow, col, shape), col)
            copies[offset] = copy
        copy._check_values = _retired.get(storage)
        return copy


def checked_pattern(crow: Tensor, col: Tensor, shape: tuple[int, int]) -> SparsityPattern:
    """Of indices that were just computed. Traced ones are checked by the ops, when they run."""
    make = stand_in if torch.compiler.is_compiling() else pattern_of
    return make(crow, col, shape)


def _equals(pattern: SparsityPattern, crow: Tensor, col: Tensor) -> bool:
    pairs = ((pattern.crow_indices, crow), (pattern.col_indices, col))
    for own, given in pairs:
        if (own.device, own.shape) != (given.device, given.shape) or given.is_floating_point():
            return False
    if col.is_cpu:
        return all(torch.equal(*pair) for pair in pairs)
    return bool((pattern.crow_indices == crow).all() & (pattern.col_indices == col).all())


def verify(pattern: SparsityPattern, *, thorough: bool = True) -> None:
    """Raise if the indices were written to since they were checked.

    Writes through `.data`, NumPy or a collective leave no mark, so the thorough check reads
    every index. The quick one does so only after a write that torch has counted.
    """
    if torch.compiler.is_compiling() or pattern._is_stand_in:
        return
    versions = (version_of(pattern._crow), version_of(pattern._col))
    if thorough or versions != pattern._versions:
        if not pattern._is_intact():
            raise_changed(pattern)
        pattern._versions = versions


def verify_for_kernel(pattern: SparsityPattern) -> None:
    """The thorough check, for code that is about to trust the indices. It waits for no device.

    There a write that left no mark fails an assertion, ahead of the work that is queued next.
    """
    verify(pattern, thorough=pattern._col.is_cpu)
    is_traced = torch.compiler.is_compiling() or pattern._is_stand_in
    if not (is_traced or pattern._col.is_cpu or pattern._is_private):
        reused(pattern, "verified", lambda: _assert_intact(pattern))


def _assert_intact(pattern: SparsityPattern) -> None:
    crow, col = pattern._crow, pattern._col
    if pattern._digest is None or pattern._digest.device != pattern.device:
        verify(pattern)  # FSDP2 moves buffers by assigning to their .data
        pattern._digest = caching.built_to_last(pattern._current_digest, col)
    with lasting_tensors():
        found = _digest_of(crow, col, pattern._digest.dtype)
        if found.shape != pattern._digest.shape:
            raise_changed(pattern)
        assert_unchanged(pattern, (found == pattern._digest).all())


def assert_unchanged(pattern: SparsityPattern, is_intact: Tensor) -> None:
    """Have the device assert `is_intact`, which a kernel may have found as it read the indices."""
    if caching.is_capturing(pattern._col):
        _note_capture(pattern)
    assert_async(is_intact, _changed(pattern))


def _note_capture(pattern: SparsityPattern) -> None:
    """torch.compile tells inputs apart by their address, so no later pattern may get this one's.

    A graph would be replayed on it with caches that are gone.
    """
    if not (pattern._is_captured or pattern._digest is None):
        _kept_for_replays.extend((pattern._crow, pattern._digest))
        pattern._is_captured = True


def retire(pattern: SparsityPattern, check: Callable[[SparsityPattern, Tensor], None]) -> None:
    """Let the bound method `check` see the values that these indices are multiplied with."""
    if not pattern._is_stand_in:
        pattern._check_values = _retired[pattern._col.untyped_storage()] = weakref.WeakMethod(check)


def guard_values(pattern: SparsityPattern, values: Tensor) -> None:
    """Let a layer that has retired this pattern refuse the values of its new one."""
    if pattern._check_values is not None and (check := pattern._check_values()):
        check(pattern, values)


def short_lived(pattern: SparsityPattern) -> SparsityPattern:
    """Mark a new pattern that will serve one product and its gradients."""
    if not pattern._is_stand_in:
        pattern._is_short_lived = True
    return pattern


def fingerprint(pattern: SparsityPattern) -> tuple[int, ...]:
    """Four integers that tell patterns apart, in any process and on any device."""
    if pattern._checksum == _UNREAD:
        verify(pattern)
        pattern._checksum = pattern._current_checksum()
    return *pattern.shape, pattern.nnz, pattern._checksum


def raise_changed(pattern: SparsityPattern) -> NoReturn:
    raise RuntimeError(_changed(pattern))


def _changed(pattern: SparsityPattern) -> str:
    return (
        f"the indices of a {pattern.shape[0]} x {pattern.shape[1]} sparse matrix were changed in "
        "place, so its values no longer belong to them. Change a layer's pattern with "
        "load_state_dict. Average models with sl.MovingAverage or sl.ema_multi_avg_fn."
    )


def derived(pattern: SparsityPattern, key: Hashable, build: Callable[[], _Derived]) -> _Derived:
    """`build()`, computed once per pattern. It must depend on the indices alone."""
    if torch.compiler.is_compiling() or pattern._is_stand_in:
        return build()
    cache = pattern._derived
    key = (key, pattern._col.device)  # FSDP2 moves buffers by assigning to their .data
    if is_capturing := caching.is_capturing(pattern._col):
        _note_capture(pattern)
    if key not in cache:
        verify_for_kernel(pattern)
        if is_capturing:
            return build()  # nothing is computed until the graph is replayed
        built = caching.built_to_last(build, pattern._col)
        caching.note_queued(cache, pattern._col)
        cache.setdefault(key, built)
    result: _Derived = cache[key]
    if not is_capturing:  # a capture may not ask an event, and starts on an idle device
        caching.follow_queued(cache, pattern._col)
    return result


def derived_for_call(
    pattern: SparsityPattern, key: Hashable, build: Callable[[], _Derived]
) -> _Derived:
    """`derived` on the CPU. A device, whose memory is scarce, keeps it only within `one_call`."""
    if torch.compiler.is_compiling() or pattern._is_stand_in or pattern._col.is_cpu:
        return derived(pattern, key, build)
    with lasting_tensors():
        return reused(pattern, key, build)

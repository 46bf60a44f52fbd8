"""What in a model is sparse, what pruning had to leave alone, and how large it is."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rich import filesize
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sparselayers.core.errors import listed, warn
from sparselayers.nn.conversion.convert import SKIP_NOTE
from sparselayers.nn.slot import Slot, converted_slots, is_converted, quantized_slots, sparse_slots
from sparselayers.pruning.allocation.depth import shortened_stacks
from sparselayers.pruning.fidelity.scores import Fidelity
from sparselayers.pruning.selection.targets import unwrapped

_UNASKED = "no rule took it"
_INDEX_BYTES = 4


@dataclass(frozen=True)
class LayerReport:
    """One sparse weight. `shape` is the weight's, (out, in) for a linear layer."""

    type: str
    shape: tuple[int, ...]
    nnz: int
    numel: int
    tied: tuple[str, ...] = ()  # the other layers that hold this weight
    is_quantized: bool = False

    @property
    def sparsity(self) -> float:
        return 1 - self.nnz / self.numel if self.numel else 0.0


@dataclass(frozen=True)
class DenseWeight:
    """A parameter of two or more dimensions that is not sparse."""

    name: str
    numel: int
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `sparsify` and `summary` return. It prints as a table.

    Attributes:
        layers: The `type`, `shape`, `nnz` and `sparsity` of each sparse weight, by module name.
        skipped: Why other modules were left dense, by name.
        dense: The `name`, `numel` and `reason` of each weight that is not sparse.
        nnz, numel, sparsity: Totals over the sparse layers.
        parameters, dense_parameters: What the whole model stores, and what its dense form would.
        removed: The share of the whole model's parameters that is gone.
        bytes, dense_bytes: The memory of their parameters and buffers. A head's int8 copy of its
            table adds to `bytes` alone.
        fidelity: How well the outputs for held-out calibration data match those before pruning,
            at most 1. It is None without such data.
        metric: What the fidelity is, such as "equal top answers".
        held_out: Both of those, or a text that says why they were not measured.
        depth: For each stack that has lost blocks, those that it kept and how many it had. The
            other figures leave the removed blocks out.

    Example:
        >>> import torch, sparselayers as sl
        >>> report = sl.sparsify(torch.nn.Sequential(torch.nn.Linear(64, 32)), 0.75)
        >>> report.layers["0"].nnz, report.sparsity, report.fidelity
        (512, 0.75, None)
    """

    layers: Mapping[str, LayerReport]
    skipped: Mapping[str, str]
    parameters: int
    dense: Sequence[DenseWeight] = ()
    bytes: int = 0
    dense_bytes: int = 0
    held_out: Fidelity | str | None = None
    depth: Mapping[str, tuple[tuple[int, ...], int]] = field(default_factory=dict)

    @property
    def fidelity(self) -> float | None:
        return self.held_out.value if isinstance(self.held_out, Fidelity) else None

    @property
    def metric(self) -> str | None:
        return self.held_out.metric if isinstance(self.held_out, Fidelity) else None

    @property
    def nnz(self) -> int:
        return sum(layer.nnz for layer in self.layers.values())

    @property
    def numel(self) -> int:
        return sum(layer.numel for layer in self.layers.values())

    @property
    def sparsity(self) -> float:
        return 1 - self.nnz / self.numel if self.numel else 0.0

    @property
    def dense_parameters(self) -> int:
        return self.parameters - self.nnz + self.numel

    @property
    def removed(self) -> float:
        return 1 - self.parameters / self.dense_parameters if self.dense_parameters else 0.0

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        def made(cls: type, each: Any) -> Any:
            return cls(**each) if isinstance(each, dict) else each

        layers = {name: made(LayerReport, each) for name, each in state["layers"].items()}
        dense = tuple(made(DenseWeight, each) for each in state.get("dense", ()))
        held_out = made(Fidelity, state.get("held_out"))
        vars(self).update({"depth": {}} | state, layers=layers, dense=dense, held_out=held_out)

    def __repr__(self) -> str:
        head = f"Removed {self.removed:.1%} of the model" if self.layers else "No sparse layers."
        sizes = f"{self.dense_parameters:,} -> {self.parameters:,} parameters"
        if self.bytes:
            sizes += f", {filesize.decimal(self.dense_bytes)} -> {filesize.decimal(self.bytes)}"
        lines = ["The figures below count only the blocks that are left."] if self.depth else []
        lines += [f"{head}: {sizes}.", self._table()] if self.layers else [f"{head} {sizes}."]
        for name, (kept, total) in self.depth.items():
            lines.insert(0, f"Kept the blocks {[*kept]} of the {total} in {_shown(name)}.")
        lines += self._reasons()
        if isinstance(self.held_out, Fidelity):
            lines.append(f"Fidelity on held-out data: {self.held_out}.")
        elif self.held_out:
            lines.append(f"The fidelity was not measured: {self.held_out}")
        return "\n".join(lines)

    def _reasons(self) -> list[str]:
        """A line for each reason, the one that costs most first."""
        groups: dict[str, list[DenseWeight]] = {}
        for weight in self.dense:
            groups.setdefault(weight.reason, []).append(weight)
        for name, reason in self.skipped.items():
            if reason not in groups:
                groups[reason] = [DenseWeight(_shown(name), 0, reason)]
        sizes = {reason: sum(each.numel for each in own) for reason, own in groups.items()}
        lines = []
        for reason in sorted(groups, key=lambda each: -sizes[each]):
            names = listed([weight.name for weight in groups[reason]])
            share = sizes[reason] and f" ({sizes[reason] / self.dense_parameters:.1%} of the model)"
            lines.append(f"Left dense: {names}{share or ''}: {reason}.")
        return lines

    def _table(self) -> str:
        rows = []
        for name, layer in self.layers.items():
            shape = " x ".join(map(str, layer.shape))
            cells = (layer.type, shape, f"{layer.nnz:,}", f"{layer.sparsity:.1%}")
            rows.append((" = ".join([_shown(name), *layer.tied]), *cells))
        rows.append(("sparse layers", "", "", f"{self.nnz:,}", f"{self.sparsity:.1%}"))
        return text_table(["layer", "type", "shape", "nnz", "sparsity"], rows, left=2)


def text_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1, ruled: bool = True
) -> str:
    """In ASCII, for any locale and any log. The first `left` columns are aligned left."""
    # Imported late, since these would add a quarter to the package's own import time.
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.MARKDOWN if ruled else None, show_edge=False, pad_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(Text(heading), justify="left" if number < left else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
    return text.getvalue().rstrip()


def summary(model: nn.Module) -> Report:
    """Describe the model's sparse layers, and the modules that pruning has skipped.

    Args:
        model: Any module, sparse or not. It is not run or changed.

    Returns:
        A `Report`, which prints as a table. Its `fidelity` is None.

    Raises:
        TypeError: `model` is not a module.

    Example:
        >>> import sparselayers as sl
        >>> sl.summary(sl.SparseLinear(64, 32, sparsity=0.75)).nnz
        512
    """
    model = unwrapped(model)
    parameters = {id(each): each for each in model.parameters() if not is_lazy(each)}
    holders, copies = _converted_weights(model, parameters)
    notes = {name: vars(module).get(SKIP_NOTE) for name, module in model.named_modules()}
    quantized = {path for path, _ in quantized_slots(model)}
    skipped = {name: note for name, note in notes.items() if note and name not in quantized}
    stored = sum(each.numel() for each in parameters.values())
    layers, unpruned = {}, []
    for key, own in holders.items():
        (name, slot), *others = own.items()
        tied = (*(label for label, _ in others), *copies.get(key, ()))
        shape, nnz = slot.layout.shape, slot.converted.nnz_in(slot.module)
        stored += nnz * slot.is_quantized
        if slot.is_quantized and nnz == math.prod(shape):
            reason = f"it is in {slot.converted.format}, and not pruned"
            unpruned.append(DenseWeight(_shown(name), nnz, reason))
        else:
            cls = type(slot.module).__name__
            layers[name] = LayerReport(cls, shape, nnz, math.prod(shape), tied, slot.is_quantized)
    dense = (*_dense_weights(model, skipped, copies), *unpruned)
    depth = {name: (kept, total) for name, (kept, total) in shortened_stacks(model).items()}
    return Report(layers, skipped, stored, dense, *_memory_of(model), depth=depth)


def _memory_of(model: nn.Module) -> tuple[int, int]:
    """The bytes of the model's parameters and buffers, and those of its dense float form."""
    tensors = {id(t): t for t in (*model.parameters(), *model.buffers()) if not is_lazy(t)}
    sizes = {key: each.numel() * each.element_size() for key, each in tensors.items()}
    dense_sizes = dict(sizes)
    for _, slot in converted_slots(model):
        own, *buffers = (getattr(slot.module, key) for key in slot.keys)
        dense_sizes |= dict.fromkeys(map(id, buffers), 0)
        if not _is_copy(slot, tensors):
            dense_sizes[id(own)] = math.prod(slot.layout.shape) * own.element_size()
    return sum(sizes.values()), sum(dense_sizes.values())


def _is_copy(slot: Slot, tensors: Mapping[int, Tensor]) -> bool:
    return bool(slot.converted.source and id(slot.converted.source.parameter) in tensors)


def _converted_weights(
    model: nn.Module, parameters: Mapping[int, Tensor]
) -> tuple[dict[int, dict[str, Slot]], dict[int, list[str]]]:
    """By a Parameter's id, its sparse or int8 holders, and the names of its int8 copies."""
    holders, copies = dict[int, dict[str, Slot]](), dict[int, list[str]]()
    for path, slot in converted_slots(model):
        if _is_copy(slot, parameters):
            copies.setdefault(id(slot.converted.source.parameter), []).append(slot.label(path))
        else:
            holders.setdefault(id(slot.parameter), {})[slot.label(path)] = slot
    return holders, copies


def _dense_weights(
    model: nn.Module, skipped: Mapping[str, str], copies: Mapping[int, list[str]]
) -> tuple[DenseWeight, ...]:
    weights: dict[int, DenseWeight] = {}
    layers = {path for path, module in model.named_modules() if is_converted(module)}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if is_lazy(parameter) or parameter.dim() < 2:
            continue
        owner = f".{name}".partition(".parametrizations.")[0]
        path = (owner.rpartition(".")[0] if owner == f".{name}" else owner)[1:]
        known = weights.get(id(parameter))
        if known is None or known.reason == _UNASKED:
            is_bias = path in layers and "bias" in name.rpartition(".")[2]
            reason = "it is a bias of a sparse layer" if is_bias else skipped.get(path, _UNASKED)
            if id(parameter) in copies:
                reason = f"it stays in float, and {copies[id(parameter)][0]} has an int8 copy"
            weights[id(parameter)] = DenseWeight(name, parameter.numel(), reason)
    return tuple(weights.values())


def _shown(name: str) -> str:
    return name or "(the model)"


class LargerThanDense(UserWarning):
    """A class of its own, so that a command that goes on to quantise can leave it out."""


def warn_if_larger(model: nn.Module, final: Mapping[Slot, float] | None = None) -> None:
    """`final` has the sparsity that weights are yet to reach, so that a run is warned early."""
    slots = {id(slot.parameter): slot for _, slot in sparse_slots(model)}
    sparsities = {id(slot.parameter): sparsity for slot, sparsity in (final or {}).items()}
    size, dense_size = _memory_of(model)
    file_growth, slack = 0.0, 0
    for key, slot in slots.items():
        (rows, cols), values = slot.layout.matrix_shape, slot.parameter
        left = min(values.numel(), round(rows * cols * (1 - sparsities.get(key, 0))))
        size -= (values.numel() - left) * (values.itemsize + _INDEX_BYTES)
        # float32 at 50% breaks even, but for the row offsets and a rounded count.
        slack += (rows + 1) * _INDEX_BYTES + values.itemsize + _INDEX_BYTES
        # A file has a bit for each position, unless all are kept.
        gone = rows * cols - left
        file_growth += (math.ceil(rows * cols / 8) if gone else 0) - gone * values.itemsize
    if size <= dense_size + slack:
        return
    width = min(slot.parameter.itemsize for slot in slots.values())
    quantizing = ", or drop the indices for inference with sl.quantize(model) or --quantize"
    warn(
        f"pruning leaves the model {size / dense_size - 1:.1%} larger than the dense one in memory "
        f"({filesize.decimal(size)} against {filesize.decimal(dense_size)})"
        f"{', and larger on file too' if file_growth > 0 else ''}. A sparse layer holds a "
        f"{_INDEX_BYTES}-byte index for each weight, so in this dtype it is smaller only above "
        f"{_INDEX_BYTES / (width + _INDEX_BYTES):.0%} sparsity. Prune further"
        f"{quantizing if any(slot.kind.generic_layer for slot in slots.values()) else ''}.",
        LargerThanDense,
    )

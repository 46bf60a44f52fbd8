"""What in a model is sparse, and what pruning had to leave alone."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sparselayers.nn.conversion.convert import SKIP_NOTE, check_is_module
from sparselayers.nn.slot import Slot, converted_slots, is_converted, quantized_slots
from sparselayers.pruning.fidelity.scores import Fidelity
from sparselayers.pruning.selection.targets import unwrapped

_UNASKED = "no rule took it"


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
        nnz, numel, sparsity: Totals over the sparse layers.
        parameters, dense_parameters: What the whole model stores, and what its dense form would.
        removed: The share of the whole model's parameters that is gone.
        bytes, dense_bytes: The memory of their parameters and buffers. A head's int8 copy of its
            table adds to `bytes` alone.
        fidelity: How well the outputs for held-out calibration data match those before pruning,
            at most 1. It is None without such data.
        metric: What the fidelity is, such as "equal top answers".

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
    held_out: Fidelity | str | None = None  # a text says why there is no fidelity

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

    def __repr__(self) -> str:
        from rich import filesize

        head = f"Removed {self.removed:.1%} of the model" if self.layers else "No sparse layers."
        sizes = f"{self.dense_parameters:,} -> {self.parameters:,} parameters"
        if self.bytes:
            sizes += f", {filesize.decimal(self.dense_bytes)} -> {filesize.decimal(self.bytes)}"
        lines = [f"{head}: {sizes}.", self._table()] if self.layers else [f"{head} {sizes}."]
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
            first, *rest = (weight.name for weight in groups[reason])
            names = f"{first} and {len(rest)} more" if rest else first
            share = (
                f" ({sizes[reason] / self.dense_parameters:.1%} of the model)"
                if sizes[reason]
                else ""
            )
            lines.append(f"Left dense: {names}{share}: {reason}.")
        return lines

    def _table(self) -> str:
        rows = []
        for name, layer in self.layers.items():
            shape = " x ".join(map(str, layer.shape))
            cells = (layer.type, shape, f"{layer.nnz:,}", f"{layer.sparsity:.1%}")
            rows.append((" = ".join([_shown(name), *layer.tied]), *cells))
        rows.append(("sparse layers", "", "", f"{self.nnz:,}", f"{self.sparsity:.1%}"))
        return markdown_table(["layer", "type", "shape", "nnz", "sparsity"], rows, left=2)


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """In ASCII, for any locale and any log. The first `left` columns are aligned left."""
    # Imported late, since rich would add a quarter to the package's own import time.
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.MARKDOWN, show_edge=False, pad_edge=False)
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
    check_is_module(model)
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
    return Report(layers, skipped, stored, dense, *memory_of(model))


def memory_of(model: nn.Module) -> tuple[int, int]:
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

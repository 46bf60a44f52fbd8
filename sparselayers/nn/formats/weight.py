"""The table of weight formats, the CSR format, and the base of the quantised ones."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from sparselayers.core.layouts import is_sparse
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import (
    SparsityPattern,
    derived,
    pattern_of,
    stand_in,
    verify_for_kernel,
)
from sparselayers.core.torch_compat import holds_data, is_any_autocast_enabled
from sparselayers.functional.convolution import convolution
from sparselayers.functional.linear import linear_of, read_input
from sparselayers.functional.operands import autocast, check_dense
from sparselayers.nn.conversion.optimizer_state import was_moved
from sparselayers.ops.backends import AUTO
from sparselayers.ops.backends.geometry import Geometry

FROZEN = (
    "a quantised weight cannot be trained or changed. Do that before sl.quantize, or make the "
    "weights float again with sl.densify, on the model or on that layer alone."
)
FORMATS: dict[str, type[Weight]] = {}
Receiver = Callable[[str, Tensor], Tensor]
_Format = TypeVar("_Format", bound="type[Weight]")
# By the id of a weight's Parameter, the modules that have held it.
_holders: weakref.WeakValueDictionary[int, weakref.WeakSet[nn.Module]]
_holders = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Layout:
    """How a weight looks as a matrix, whose rows are outputs and whose columns are inputs."""

    shape: tuple[int, ...]  # of `to_dense()`, and in files and reports
    matrix_shape: tuple[int, int]
    is_transposed: bool = False  # the stock module has each part's inputs before its outputs
    parts: int = 1  # the rows are this many equal runs, each with an input of its own
    positions: int = 1  # of a kernel: a column is channel × positions + position
    stock: tuple[int, ...] | None = None  # the stock shape, where the fields above do not tell it

    @property
    def stock_shape(self) -> tuple[int, ...]:
        swapped = (*self.shape[:-2], *self.shape[:-3:-1])
        return self.stock or (swapped if self.is_transposed else self.shape)

    def as_matrix(self, stock: Tensor, part: int | None = None) -> Tensor:
        parts, outputs, inputs, positions = self._sizes()
        if self.is_transposed:
            stock = stock.reshape(parts, inputs, outputs, positions).transpose(1, 2)
        if part is None:
            return stock.reshape(self.matrix_shape)
        return stock.unflatten(0, (parts, -1))[part].reshape(outputs, self.matrix_shape[1])

    def as_stock(self, matrix: Tensor) -> Tensor:
        matrix = matrix.reshape(self._sizes()).transpose(1, 2) if self.is_transposed else matrix
        return matrix.reshape(self.stock_shape)

    def _sizes(self) -> tuple[int, int, int, int]:
        rows, cols = self.matrix_shape
        return self.parts, rows // max(self.parts, 1), cols // self.positions, self.positions


def prefix_of(name: str) -> str:
    """What starts the keys of the tensors that make up the weight `name`."""
    return "" if name == "weight" else f"{name}_"


class Weight:
    """A subclass is a format, and an instance goes with one weight of one module.

    The tensors themselves are a Parameter and some buffers of the module, where torch's tools find
    and swap them. Modules that hold the same Parameter hold the same weight.
    """

    format: ClassVar[str]  # in files and class names, so it never changes
    is_quantized: ClassVar[bool] = False
    unset: ClassVar[int] = 0  # fills the buffers of a layer that has left the meta device
    pickled: ClassVar[Sequence[str]] = ()  # the attributes of its own that a copy keeps
    pattern: SparsityPattern | None = None  # None unless the buffers hold checked indices
    source: Any = None  # the Slot of a weight that this one is a copy of, and was tied to
    holders: weakref.WeakSet[nn.Module] | None = None
    copies: weakref.WeakSet[nn.Module] | None = None  # that `deepcopy` has made of its module
    replacements = 0  # how often it was loaded, assigned or given a pattern
    followed: Any = None  # in an average, the model's pattern and its own when they were last equal
    last_seen: Any = None  # in any other copy, some of its values at a Pruner's last step

    def __init__(self, name: str, layout: Layout, pieces: int = 1) -> None:
        self.keys, self.layout = self.keys_for(name, pieces), layout
        self.backend = AUTO  # sl.tune's choice

    @classmethod
    def tensor_names(cls, pieces: int) -> Sequence[str]:
        """The Parameter's, and then the buffers'. `pieces` parts have products of their own."""
        raise NotImplementedError

    def linear(self, module: Any, input: Tensor, bias: Tensor | None, part: int | None) -> Tensor:
        """`F.linear` with the matrix, or with one of its layout's parts."""
        raise NotImplementedError

    def convolve(
        self, module: Any, input: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        raise NotImplementedError(f"the format {self.format} has no convolution.")

    def matrix_in(self, module: nn.Module) -> Tensor:
        """The dense matrix. This can be traced."""
        raise NotImplementedError

    def nnz_in(self, module: nn.Module) -> int:
        raise NotImplementedError

    def prepare(self, module: nn.Module) -> None:
        """Called when the module has been given other buffers."""

    def receiver(self, original: Any) -> Receiver:
        """What a replica of `original` keeps, given a key and nn.DataParallel's copied buffer."""
        return lambda key, copied: copied

    @classmethod
    def keys_for(cls, name: str, pieces: int = 1) -> tuple[str, ...]:
        return tuple(prefix_of(name) + each for each in cls.tensor_names(pieces))

    def values_in(self, module: nn.Module) -> Any:
        # Without the failed lookup that precedes each call of nn.Module's __getattr__.
        parameters, key = module._parameters, self.keys[0]
        return parameters[key] if key in parameters else getattr(module, key)

    def buffers_in(self, module: nn.Module) -> list[Tensor]:
        return [getattr(module, key) for key in self.keys[1:]]

    def note_holder(self, module: nn.Module) -> None:
        self.holders = _holders.setdefault(id(self.values_in(module)), weakref.WeakSet())
        self.holders.add(module)

    def to_plain(self) -> dict[str, Any]:
        """What a pickle holds, which names no class of the package."""
        plain = {name: copy.copy(getattr(self, name)) for name in ("format", "keys", *self.pickled)}
        return plain | {"layout": astuple(self.layout), "source": tuple(self.source or ())}

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> Weight:
        weight = object.__new__(FORMATS[plain["format"]])
        vars(weight).update(plain, layout=Layout(*plain["layout"]), backend=AUTO)
        return weight


def register_format(format: _Format) -> _Format:
    FORMATS[format.format] = format
    return format


@register_format
class SparseWeight(Weight):
    """An immutable pattern, and values that train. Only `change.py` gives it another pattern."""

    format, unset, pickled = "csr", -1, ("state",)

    def __init__(self, name: str, layout: Layout, pieces: int = 1) -> None:
        super().__init__(name, layout)
        self.state: dict[str, Tensor] = {}  # a pruning method's, which moves with the values

    @classmethod
    def tensor_names(cls, pieces: int) -> Sequence[str]:
        return "values", "crow_indices", "col_indices"

    def linear(
        self,
        module: Any,
        input: Tensor,
        bias: Tensor | None,
        part: int | None,
        observer: Any = None,
    ) -> Tensor:
        pattern, values = self.pattern_in(module), self.values_in(module)
        if part is not None:
            patterns = module._parts_of(pattern, self.layout.parts)
            pattern, start = patterns[part], sum([each.nnz for each in patterns[:part]])
            values = values[start : start + pattern.nnz]
        return linear_of(input, pattern, values, bias, None, self.backend, observer)

    def convolve(
        self, module: Any, input: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        pattern, values = self.pattern_in(module), self.values_in(module)
        return convolution(input, pattern, values, bias, geometry, self.backend)

    def matrix_in(self, module: nn.Module) -> Tensor:
        return SparseMatrix(self.pattern_in(module), self.values_in(module)).to_dense()

    def nnz_in(self, module: nn.Module) -> int:
        return self.buffers_in(module)[1].shape[0]

    def receiver(self, original: Any) -> Receiver:
        """The indices are checked and transposed once for each device."""
        verify_for_kernel(own := self.pattern_in(original))

        def receive(key: str, copied: Tensor) -> Tensor:
            pattern, device = own, copied.device
            if device != own.device:
                pattern = derived(own, ("on", device), lambda: own.to(device))
            self.pattern = None if pattern._is_stand_in else pattern
            return pattern.crow_indices if key == self.keys[1] else pattern.col_indices

        return receive

    def pattern_in(self, module: nn.Module) -> SparsityPattern:
        _, crow_key, col_key = self.keys
        if not torch.compiler.is_dynamo_compiling() and (own := self.pattern) is not None:
            buffers = module._buffers
            if own._crow is buffers[crow_key] and own._col is buffers[col_key]:
                return own
        crow, col = getattr(module, crow_key), getattr(module, col_key)
        shape = self.layout.matrix_shape
        if torch.compiler.is_compiling():
            return stand_in(crow, col, shape)
        # Something else stands in the buffers, as under torch.func.functional_call.
        if self.is_unset_in(module):
            raise ValueError(
                f"this {type(module).__name__} was built on the meta device and has no pattern "
                "yet. Load a state dict, or call reset_parameters()."
            )
        return pattern_of(crow, col, shape)

    def is_unset_in(self, module: nn.Module) -> bool:
        crow = getattr(module, self.keys[1])
        return self.pattern is None and holds_data(crow) and bool((crow == self.unset).all())

    def refuse_former(self, pattern: SparsityPattern, values: Tensor) -> None:
        """Raise if this weight's values are multiplied with indices that it has given up."""
        is_own = _holders.get(id(values)) is self.holders and was_moved(values)
        if is_own and pattern != self.pattern:
            raise RuntimeError(
                "these indices were taken from a sparse layer, as by torch.export, whose pattern "
                "has changed since, so its values no longer belong to them. Take them again, or "
                "from a copy.deepcopy of the layer."
            )


class Quantized(NamedTuple):
    """A quantised matrix in a form that owes nothing to the kernels."""

    mask: Tensor | None  # None if it is dense
    values: Tensor  # as a matrix
    extras: Mapping[str, Tensor]  # such as scales, by their names in a file

    @property
    def nnz(self) -> int:
        return self.values.numel() if self.mask is None else int(self.mask.count_nonzero())


class QuantizedWeight(Weight):
    """A frozen weight in buffers. Its Parameter, the `placeholder`, is the float weight's, emptied.

    That keeps the dtype and the device, and shows when an optimizer expects to train the weight.
    """

    is_quantized, pickled = True, ("nnz",)
    extras: ClassVar[Sequence[str]] = ()  # those that every weight has
    optional_extras: ClassVar[Mapping[str, int]] = {}  # with the file version that each needs
    forwards: ClassVar[Mapping[str, Callable[..., Tensor]]] = {}  # faster ones, by a kind's name
    nnz = 0

    def pack(self, matrix: Quantized) -> list[Tensor]:
        """The buffers."""
        raise NotImplementedError

    def unpack(self, buffers: Sequence[Tensor]) -> Quantized:
        """The reverse of `pack`. Raises ValueError if the buffers are damaged."""
        raise NotImplementedError

    @classmethod
    def check_saved(cls, name: str, tensor: Tensor, sizes: tuple[int, int, int]) -> None:
        """Raise ValueError for bad `values` or a bad extra. The sizes: pieces, rows and inputs."""

    def is_rounding_of(self, matrix: Quantized, original: Tensor) -> bool:
        """Whether the two differ by no more than rounding, so that they may be tied again."""
        return False

    def nnz_in(self, module: nn.Module) -> int:
        return self.nnz

    def operands(self, module: nn.Module, input: Tensor, bias: Tensor | None) -> tuple[Tensor, Any]:
        """The input and the bias of a product, checked and cast as for a float weight."""
        like = self.values_in(module)
        if is_sparse(input):
            input = read_input(input, like, input.shape[-1]).to_dense().view(input.shape)
        check_dense("the input", input)
        if is_any_autocast_enabled():
            input, like, bias = autocast(input), autocast(like), autocast(bias)
        if input.dtype != like.dtype:
            raise TypeError(
                f"expected an input of the weight's dtype {like.dtype}, got {input.dtype}."
            )
        return input, bias


def weights_of(module: nn.Module) -> dict[str, Any]:
    """Its weights that are not dense, all of which have the same format."""
    return vars(module).get("_sparse_weights", {})


def sparse_weights(module: nn.Module) -> dict[str, SparseWeight]:
    return {name: each for name, each in weights_of(module).items() if not each.is_quantized}


def modules_holding(parameter: Tensor, format: type[Weight] = SparseWeight) -> list[nn.Module]:
    """The modules that have this Parameter in a weight of that format."""
    return [
        module
        for module in _holders.get(id(parameter), ())
        for each in weights_of(module).values()
        if isinstance(each, format) and each.values_in(module) is parameter
    ]

"""The experts of a mixture that transformers stores as 3-D parameters, and their routers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from sparselayers.core.torch_compat import is_fx_tracing
from sparselayers.functional.linear import linear_of
from sparselayers.functional.operands import autocast
from sparselayers.nn.conversion.kinds import (
    Kind,
    base_named,
    generated_class,
    kind_of,
    register_kind,
)
from sparselayers.nn.formats.weight import Layout, SparseWeight, weights_of
from sparselayers.nn.layers.layer import CompositeLayer
from sparselayers.nn.lazy_weight import LazyWeight
from sparselayers.nn.module import SparseModule
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.ops.grouped import Span, grouped_spmm, parts_of, runs_of

# Known by name, since importing transformers takes seconds.
_INTERFACE = "transformers.integrations.moe"
_ROUTER_NAME = re.compile(r"router|gating|^gate$", re.IGNORECASE)


class _Experts(SparseModule):
    """Computes what transformers' experts interface defines, with a matrix for each expert.

    A converted module extends its stock class too, whose gate and norm it goes on using.
    """

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        """Sum for each token its chosen experts' outputs, times their weights.

        The experts and their weights are (tokens, k). An index past the last expert chooses none.
        """
        experts, shares = _routing(hidden_states, [*routing, *named.values()])
        up, down = _weight_names(self)
        count = Slot(self, up).layout.parts
        ids, order = experts.reshape(-1).sort(stable=True)
        bounds = torch.searchsorted(ids, torch.arange(count + 1, device=ids.device))
        if not (bounds.is_cpu or bounds.is_meta):
            bounds = bounds.cpu()  # the step's one wait, which serves every product and gradient
        is_idle, ids = ids >= count, ids.clamp(max=count - 1)
        rows = hidden_states.index_select(0, order // experts.shape[1])
        rows = self._projected(up, rows, ids, bounds)
        rows = self.act_fn(rows) if up == "up_proj" else self._apply_gate(rows)
        rows = self._projected(down, rows, ids, bounds)
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, ids)
        numbers = torch.arange(order.shape[0], device=order.device)
        places = torch.empty_like(order).scatter_(0, order, numbers)
        rows = rows.index_select(0, places).view(*experts.shape, rows.shape[1])
        shares = shares.masked_fill(is_idle.index_select(0, places).view(experts.shape), 0)
        return (rows * shares.unsqueeze(2)).sum(1).to(hidden_states.dtype)

    def _projected(self, name: str, rows: Tensor, ids: Tensor, bounds: Tensor) -> Tensor:
        """Rows that are sorted by their experts `ids`, each times its expert's matrix."""
        output = self._products(name, rows, bounds)
        if not getattr(self, "has_bias", False):
            return output
        return output + getattr(self, f"{name}_bias").index_select(0, ids).to(output.dtype)

    def _products(self, name: str, rows: Tensor, bounds: Any) -> Tensor:
        """`bounds` is a tensor, or a list if the host knows them."""
        weight = self._sparse_weights.get(name)
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_fx_tracing()
        is_sparse = isinstance(weight, SparseWeight)
        is_whole = is_sparse and (is_traced or Slot(self, name).pattern._is_stand_in)
        if isinstance(bounds, list) and (is_whole or is_traced):
            bounds = torch.tensor(bounds, device="cpu")
        if is_whole:
            return self._traced_product(name, rows, bounds)
        if torch.jit.is_tracing():
            form = weight.format if weight else "dense"
            raise RuntimeError(f"torch.jit.trace would fix the routing, since {name} is {form}.")
        if rows.is_meta:
            return rows.new_empty(rows.shape[0], Slot(self, name).layout.shape[1])
        if is_traced:
            inputs = dict(enumerate(_split(rows, bounds)[:-1]))
        else:
            # With no token at all, an empty product still makes the gradient that DDP waits for.
            runs = runs_of(bounds if isinstance(bounds, list) else bounds.tolist()) or {0: (0, 0)}
            inputs = dict(zip(runs, _pieces(rows, runs.values()), strict=True))
        outputs = self._each_product(name, inputs)
        if self._observers:
            pairs = zip(inputs.items(), outputs, strict=True)
            outputs = [self._observed(name, input, output, part) for (part, input), output in pairs]
        output = torch.cat(outputs)
        if not torch.compiler.is_compiling() and len(output) == len(rows):
            return output
        return nn.functional.pad(output, (0, 0, 0, rows.shape[0] - output.shape[0]))

    def _each_product(self, name: str, inputs: dict[int, Tensor]) -> list[Tensor]:
        if (weight := self._sparse_weights.get(name)) is None:
            layout = Slot(self, name).layout
            stock = getattr(self, name).view(layout.parts, -1, layout.stock_shape[-1])
            matrices = (stock.mT if layout.is_transposed else stock).unbind()
            return [nn.functional.linear(input, matrices[part]) for part, input in inputs.items()]
        if weight.is_quantized:
            return [weight.linear(self, input, None, part) for part, input in inputs.items()]
        values = weight.values_in(self)
        parts = parts_of(weight.pattern_in(self), values, weight.layout.parts)
        pieces = _pieces(values, [parts[part][1] for part in inputs])
        return [
            linear_of(input, parts[part][0], own, None, None, weight.backend)
            for (part, input), own in zip(inputs.items(), pieces, strict=True)
        ]

    def _traced_product(self, name: str, rows: Tensor, bounds: Tensor) -> Tensor:
        weight = self._sparse_weights[name]
        operands = autocast(weight.values_in(self)), autocast(rows)
        output = grouped_spmm(weight.pattern_in(self), *operands, bounds, weight.backend)
        if name not in self._observers:
            return output
        *outputs, idle = _split(output, bounds)
        pairs = enumerate(zip(_split(operands[1], bounds), outputs, strict=False))
        return torch.cat([*(self._observed(name, *pair, part) for part, pair in pairs), idle])

    @classmethod
    def from_dense(cls, source: nn.Module, sparsity: float | None = None) -> NoReturn:
        raise TypeError("experts are converted in place: call sl.sparsify with `types: Experts`.")


class SparseExperts(_Experts, CompositeLayer):
    """Experts with sparse float weights."""


class _Llama4:
    transposes: ClassVar = {"gate_up_proj": True, "down_proj": True}

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        """Each expert is given every token, as zeros unless it was chosen. Those are left out."""
        rows = hidden_states.reshape(self.num_experts, -1, self.hidden_size)
        experts = torch.arange(self.num_experts, device=rows.device).unsqueeze(1)
        # A row of zeros gives zeros. Its gradient is zero too if the activation is, at zero.
        is_needed = (rows != 0).any(2) | (self.act_fn(rows.new_zeros(1)) != 0)
        chosen = torch.where(is_needed, experts, self.num_experts).view(-1, 1)
        return _Experts.forward(self, rows.flatten(0, 1), chosen, rows.new_ones(chosen.shape))

    def _apply_gate(self: Any, rows: Tensor) -> Tensor:
        gate, up = rows.chunk(2, 1)
        return up * self.act_fn(gate)


class _JetMoe:
    transposes: ClassVar = {"weight": False}

    def forward(self: Any, inputs: Tensor, expert_size: Sequence[int]) -> Tensor:
        return self._products("weight", inputs, [0, *itertools.accumulate(expert_size)])


class _Numbers:
    """DBRX's parent takes an expert's matrix as `view(shape)[expert]`, and here gets its number."""

    def view(self, shape: Any) -> _Numbers:
        return self

    def __getitem__(self, expert: Any) -> int:
        return int(expert)


class _DbrxWeight(LazyWeight):
    def view(self, *shape: Any) -> Any:
        sizes = -1, self._slot.module.ffn_hidden_size, self._slot.module.hidden_size
        return _Numbers() if shape == (sizes,) else super().view(*shape)


class _Dbrx:
    transposes: ClassVar = {"w1": False, "v1": False, "w2": True}

    def __getattr__(self: Any, name: str) -> Any:
        if name not in weights_of(self):
            return SparseModule.__getattr__(self, name)
        return _Numbers() if torch.compiler.is_compiling() else _DbrxWeight(Slot(self, name))

    def forward(self: Any, x: Tensor, *matrices: Any) -> Tensor:
        numbers = [each for each in matrices if not isinstance(each, Tensor)]
        if not (numbers or self._observers):
            return self._stock_class.forward(self, x, *matrices)
        first = matrices[0]  # while it is calibrated, all three may still be dense
        at = numbers or [(first.storage_offset() - self.w1.storage_offset()) // first.numel()]
        bounds = [x.shape[0] * (each > at[0]) for each in range(self.moe_num_experts + 1)]
        gate, up = self._products("w1", x, bounds), self._products("v1", x, bounds)
        return self._products("w2", self.activation_fn(gate) * up, bounds)


# The classes that do not follow the interface, each with the methods that replace `_Experts`'s.
# `transposes` says of each weight whether it has its inputs first.
_DESIGNS = {"Llama4TextExperts": _Llama4, "JetMoeParallelExperts": _JetMoe, "DbrxExpertGLU": _Dbrx}


def _design_of(cls: type) -> Any:
    return _DESIGNS[base.__name__] if (base := base_named(cls, *_DESIGNS)) else None


class AllExperts(nn.Module):
    """Dense experts for ONNX. Each takes every token, so no size depends on the routing."""

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        experts, shares = _routing(hidden_states, [*routing, *named.values()])
        own: Any = self
        up, down = _weight_names(self)
        ids = torch.arange(getattr(self, up).shape[0], device=experts.device).unsqueeze(1)
        rows = self._projected(up, hidden_states).flatten(0, 1)
        rows = own.act_fn(rows) if up == "up_proj" else own._apply_gate(rows)
        rows = self._projected(down, rows.view(ids.shape[0], -1, rows.shape[1]))
        if getattr(self, "has_post_expert_norm", False):
            ids_of_rows = ids.expand(rows.shape[:2]).flatten()
            rows = own._apply_post_expert_norm(rows.flatten(0, 1), ids_of_rows).view(rows.shape)
        shares = torch.where(experts == ids.unsqueeze(2), shares, 0).sum(2, keepdim=True)
        return torch.where(shares == 0, 0, rows * shares).sum(0).to(hidden_states.dtype)

    def _projected(self, name: str, rows: Tensor) -> Tensor:
        stock: Tensor = getattr(self, name)
        output = rows @ (stock if self.is_transposed else stock.transpose(1, 2))
        has_bias = getattr(self, "has_bias", False)
        return output + getattr(self, f"{name}_bias").unsqueeze(1) if has_bias else output


def _routing(hidden_states: Tensor, given: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The experts and their weights, whose names differ from class to class."""
    experts = [tensor for tensor in given if not tensor.is_floating_point()]
    shares = [tensor for tensor in given if tensor.is_floating_point()]
    if len(experts) != 1 or len(shares) != 1:
        raise TypeError(
            "expected the tokens, their experts as integers and those experts' weights as floats, "
            f"got the tokens and {[tensor.dtype for tensor in given]}."
        )
    shapes = [tuple(tensor.shape) for tensor in (hidden_states, *experts, *shares)]
    if any(len(s) != 2 or s[0] != shapes[0][0] for s in shapes) or shapes[1] != shapes[2]:
        raise ValueError(
            f"expected shapes (tokens, features), (tokens, k) and (tokens, k), got {shapes}."
        )
    return experts[0], shares[0]


def _pieces(tensor: Tensor, spans: Iterable[Span]) -> Sequence[Tensor]:
    """Rising spans in one split. The gradient of each slice would be as large as the tensor."""
    sizes, done = [], 0
    for start, stop in spans:
        sizes += [start - done, stop - start]
        done = stop
    return tensor.split([*sizes, len(tensor) - done])[1::2]


def _split(rows: Tensor, bounds: Tensor) -> Sequence[Tensor]:
    """Each expert's rows and then the idle ones. A tracer cannot tell which are empty."""
    sizes = bounds.diff(append=bounds.new_full((1,), rows.shape[0])).tolist()
    return rows.split(sizes)


def _weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _layer_for(stock: type, layer: type) -> type[nn.Module]:
    name = layer.__name__.removesuffix("Experts") + stock.__name__
    return generated_class(name, (*filter(None, [_design_of(stock)]), layer, stock))


@register_kind
class ExpertsKind(Kind):
    name, rule_type, layer, weight_rank = "experts", "Experts", SparseExperts, 3
    generic_layer, gains_unpruned, packs_each_part = _Experts, True, True

    def stock_base(self, cls: type) -> type[nn.Module] | None:
        """The class whose forward `use_experts_implementation` has wrapped."""
        for base in cls.__mro__:
            if getattr(vars(base).get("forward"), "__globals__", {}).get("__name__") == _INTERFACE:
                return base
        return base_named(cls, *_DESIGNS)

    def layer_for(self, stock: Any, format: Any = SparseWeight) -> Any:
        layer = super().layer_for(stock, format)
        return layer if stock is None else _layer_for(stock, layer)

    def traceable_for(self, stock: Any) -> Any:
        return stock if _design_of(stock) else _layer_for(stock, AllExperts)

    def why_not(self, module: Any) -> str | None:
        if getattr(module, "_is_expert_parallel", False):
            return "its experts are spread over several processes"
        return None

    def spared(self, model: nn.Module) -> dict[nn.Module, str]:
        return dict.fromkeys(routers(model), "`all` spares the routers of experts")

    def weight_names(self, module: Any) -> Sequence[str]:
        design = _design_of(type(module))
        return list(design.transposes) if design else _weight_names(module)

    def layout(self, module: Any, name: str, stock_shape: tuple[int, ...]) -> Layout:
        design, (*stack, rows, cols) = _design_of(type(module)), stock_shape
        count, rows = (*stack, rows) if stack else (module.moe_num_experts, module.ffn_hidden_size)
        is_transposed = design.transposes[name] if design else bool(module.is_transposed)
        rows, cols = (cols, rows) if is_transposed else (rows, cols)
        stock = None if stack else stock_shape
        return Layout((count, rows, cols), (count * rows, cols), is_transposed, count, 1, stock)


def routers(model: nn.Module) -> set[nn.Module]:
    """The modules that choose among experts, with all that they contain.

    One stands beside its experts, and has an output for each of them or is called a router.
    """
    found: set[nn.Module] = set()
    for parent in model.modules():
        children = dict(parent.named_children())
        banks = [child for name, child in children.items() if _holds_experts(name, child)]
        lists = [child for child in children.values() if isinstance(child, nn.ModuleList)]
        if not (banks or lists):
            continue
        for name, child in children.items():
            is_named = any(map(_ROUTER_NAME.search, (name, type(child).__name__)))
            outputs = getattr(child, "out_features", None)
            # Any stack of blocks is a list, and any classifier may have as many outputs.
            if child not in banks and (
                (is_named and (banks or any(outputs == len(each) for each in lists)))
                or (outputs is not None and outputs in map(_expert_count, banks))
            ):
                found.update(child.modules())
    return found


def _holds_experts(name: str, module: nn.Module) -> bool:
    is_named = name.endswith("experts") or type(module).__name__.endswith("Experts")
    return is_named or isinstance(kind_of(module), ExpertsKind)


def _expert_count(bank: nn.Module) -> int | None:
    if isinstance(kind_of(bank), ExpertsKind):
        return slots_of(bank)[0].layout.parts
    return len(bank) if isinstance(bank, nn.ModuleList | nn.ModuleDict) else None

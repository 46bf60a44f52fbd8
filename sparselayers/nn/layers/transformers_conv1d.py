"""transformers' Conv1D, as in GPT-2: a linear layer whose weight is (in, out)."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparselayers.nn.conversion.kinds import STOCK_CLASS, register_kind
from sparselayers.nn.formats.weight import Layout
from sparselayers.nn.layers.linear import LinearKind


@register_kind
class Conv1DKind(LinearKind):
    def stock_base(self, cls: type) -> type[nn.Module] | None:
        # By name, since importing transformers takes seconds.
        own = (base for base in cls.__mro__ if base.__module__.startswith("transformers."))
        return next((base for base in own if base.__name__ == "Conv1D"), None)

    def takes(self, cls: type) -> bool:
        return self.stock_base(cls) is not None

    def layout(self, module: Any, name: str, stock_shape: tuple[int, ...]) -> Layout:
        inputs, outputs = stock_shape
        return Layout((outputs, inputs), (outputs, inputs), is_transposed=True)

    def blank(self, module: Any) -> nn.Module:
        cls: Any = self.stock_base(vars(module).get(STOCK_CLASS, type(module)))
        settings = self.settings(module)
        blank: nn.Module = cls(settings["out_features"], settings["in_features"])
        return blank

    def to_stock(self, attributes: dict[str, Any]) -> None:
        attributes.update(nf=attributes.pop("out_features"), nx=attributes.pop("in_features"))

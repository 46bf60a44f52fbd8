"""Let sentence-transformers open the modules of its own, such as `Dense`, once they are pruned."""

from __future__ import annotations

import inspect
from contextlib import nullcontext
from typing import Any

from sentence_transformers.base.modules.module import Module

from sparselayers.integrations.training import convert_before_loading
from sparselayers.integrations.wrapping import Stock, wrap


@wrap(Module, "load_torch_weights")
def _load_torch_weights(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    module = inspect.signature(stock).bind(*args, **kwargs).arguments.get("model")
    with nullcontext() if module is None else convert_before_loading(module):
        return stock(*args, **kwargs)

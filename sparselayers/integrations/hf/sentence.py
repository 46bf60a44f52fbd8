"""Let sentence-transformers open the modules of its own, such as `Dense`, once they are pruned."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from sparselayers.checkpoint import convert_as_saved
from sparselayers.integrations.imports import after_import
from sparselayers.integrations.wrapping import wrap_method

# Where its base class `Module` is, and where it was in earlier releases.
_HOMES = ("sentence_transformers.base.modules.module", "sentence_transformers.models.Module")


@functools.cache
def teach_sentence_transformers() -> None:
    for home in _HOMES:
        after_import(home, functools.partial(_wrap, home))


def _wrap(home: str) -> None:
    base = getattr(sys.modules[home], "Module", None)
    if getattr(base, "__module__", None) == home and "load_torch_weights" in vars(base):
        wrap_method(base, "load_torch_weights", _converting)


def _converting(stock: Any) -> Any:
    @functools.wraps(stock)
    def load_torch_weights(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        if (module := call.arguments.pop("model", None)) is not None:
            convert_as_saved(module, stock(*call.args, **call.kwargs))  # which gives the state
        return stock(*args, **kwargs)

    return load_torch_weights

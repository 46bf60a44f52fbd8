"""PyTorch layers whose weights are really sparse: smaller and faster, in training too."""

import importlib as _importlib
import types as _types

from sparselayers import functional, nn
from sparselayers import old_paths as _old_paths
from sparselayers.checkpoint import load, load_state_dict, save
from sparselayers.core.errors import CheckpointError, RecipeError
from sparselayers.core.layouts import as_sparse
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.distillation import Distillation
from sparselayers.inference.comparison import compare
from sparselayers.inference.compiling import compile
from sparselayers.inference.quantization import quantize
from sparselayers.inference.tuning import tune
from sparselayers.integrations import hooks as _hooks
from sparselayers.integrations.averaging import MovingAverage, ema_multi_avg_fn
from sparselayers.integrations.onnx import export_onnx
from sparselayers.nn import *  # noqa: F403
from sparselayers.nn.conversion.convert import densify
from sparselayers.nn.module import SparseModule
from sparselayers.ops.backends import use_backend
from sparselayers.pruning.allocation.planning import plan
from sparselayers.pruning.one_shot import sparsify
from sparselayers.pruning.report import Report, summary
from sparselayers.pruning.training.pruner import Pruner
from sparselayers.recipe import Recipe
from sparselayers.recipe.builder import build

__version__ = "0.2.0"  # pyproject.toml reads it from here

__all__ = [
    "CheckpointError",
    "Distillation",
    "MovingAverage",
    "Pruner",
    "Recipe",
    "RecipeError",
    "Report",
    "SparseMatrix",
    "SparseModule",
    "SparsityPattern",
    "as_sparse",
    "build",
    "compare",
    "compile",
    "densify",
    "ema_multi_avg_fn",
    "export_onnx",
    "functional",
    "load",
    "load_state_dict",
    "plan",
    "quantize",
    "save",
    "sparsify",
    "summary",
    "tune",
    "use_backend",
]
__all__ += nn.__all__

_hooks.connect()
_old_paths.register()
for _public in map(globals().get, __all__):
    if isinstance(_public, type):
        _public.__module__ = __name__  # pickles name it by the path that never changes


def __getattr__(name: str) -> _types.ModuleType:
    if name in ("hf", "lightning"):  # imported on first use, because each takes seconds
        return _importlib.import_module(f"sparselayers.{name}")
    raise AttributeError(f"module 'sparselayers' has no attribute {name!r}")

"""Build the model that a recipe describes, from a fixed table of classes."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparselayers import nn as sparse_nn
from sparselayers.core.errors import RecipeError
from sparselayers.core.interop.files import load_pattern
from sparselayers.recipe import values
from sparselayers.recipe.recipes import LayerSpec, RecipeLike, as_recipe
from sparselayers.recipe.source import FieldError
from sparselayers.recipe.values import show, suggest

_DTYPE_NAMES = ("float32", "float64", "float16", "bfloat16", "complex64", "complex128")
_DTYPES = {name: getattr(torch, name) for name in (*_DTYPE_NAMES, "float", "double", "half")}
_DTYPES |= {"fp32": torch.float, "fp64": torch.double, "fp16": torch.half, "bf16": torch.bfloat16}
# These wrap other modules, which a recipe has no way to pass.
_WRAPPERS = {"Sequential", "DataParallel", "TransformerEncoder", "TransformerDecoder"}


def build(recipe: RecipeLike) -> nn.Sequential:
    """Build the layers under a recipe's `model:`. The `prune:` rules are not applied.

    A layer's `pattern` names a .mtx, .npz or .csv file, relative to the recipe's own.

    Args:
        recipe: A YAML file, a mapping or a `Recipe`.

    Returns:
        An `nn.Sequential` whose layers are named "0", "1" and so on.

    Raises:
        RecipeError: There is no `model:`, or a layer's type or arguments are wrong.

    Example:
        >>> model = sl.build({"model": [{"type": "Linear", "in_features": 8, "out_features": 2}]})
        >>> model(torch.zeros(5, 8)).shape
        torch.Size([5, 2])
    """
    recipe = as_recipe(recipe)
    if not recipe.model:
        fix = "List the layers there, or build the model in Python."
        raise RecipeError(f"{recipe.location}: there is no `model:` section to build. {fix}")
    classes = _layer_classes()
    # A typo in the last layer should not wait for the others to be allocated.
    calls = [(layer, _arguments(layer, classes)) for layer in recipe.model]
    model = nn.Sequential()
    for layer, arguments in calls:
        try:
            if (files := arguments.pop("pattern", None)) is not None:
                blank = classes[layer.type](**arguments | {"device": "meta"})
                arguments["pattern"] = _read_patterns(files, blank.pattern, layer, recipe.location)
            model.append(classes[layer.type](**arguments))
        except RecipeError:
            raise
        except Exception as error:  # torch rejects arguments with every kind, assertions too
            cause = str(error).partition("\n")[0][:300].rstrip(".") or type(error).__name__
            problem = f"cannot build {layer.type}: {cause}. Correct its arguments."
            raise RecipeError(f"{layer.location}: {problem}") from error
    return model


def _read_patterns(files: Any, like: Any, layer: LayerSpec, recipe_file: str) -> Any:
    """The pattern in a file, or a dict of them, of the shapes that a layer's own have in `like`."""
    where = f"{layer.location_of('pattern')}: {layer.type}.pattern"
    if isinstance(like, Mapping):
        if not isinstance(files, Mapping) or files.keys() - like.keys():
            names = ", ".join(like)
            raise RecipeError(f"{where}: expected a file for some of {names}, got {show(files)}.")
        return {key: _read_patterns(files[key], like[key], layer, recipe_file) for key in files}
    if not isinstance(files, str):
        raise RecipeError(f"{where}: expected the name of a file, got {show(files)}.")
    path = Path(recipe_file).parent / files
    try:
        return load_pattern(path, like.shape)
    except Exception as error:  # SciPy, NumPy, zipfile and gzip each have their own
        raise RecipeError(f"{where}: cannot use {path}: {str(error).rstrip('.')}.") from error


def _layer_classes() -> dict[str, type[nn.Module]]:
    names = {name: getattr(sparse_nn, name) for name in sparse_nn.__all__} | vars(nn)
    classes = {k: c for k, c in names.items() if isinstance(c, type) and issubclass(c, nn.Module)}
    usable = {name: cls for name, cls in classes.items() if cls.forward is not nn.Module.forward}
    return {name: cls for name, cls in usable.items() if name not in _WRAPPERS}


def _arguments(layer: LayerSpec, classes: dict[str, type[nn.Module]]) -> dict[str, Any]:
    if layer.type not in classes:
        fix = suggest(layer.type.rpartition(".")[2], classes)
        where = layer.location_of("type")
        raise RecipeError(f"{where}: unknown layer type {show(layer.type)}. {fix}")
    parameters = _constructor_parameters(classes[layer.type])
    arguments = {}
    for key, value in layer.options.items():
        if key not in parameters:
            problem = f"{layer.type} has no argument {show(key)}. {suggest(key, parameters)}"
            raise RecipeError(f"{layer.location_of(key)}: {problem}")
        try:
            arguments[key] = _as_argument(value, parameters[key])
        except FieldError as error:
            raise RecipeError(f"{layer.location_of(key)}: {layer.type}.{key}: {error}") from None
    required = [name for name, item in parameters.items() if item.default is item.empty]
    if missing := [name for name in required if name not in arguments]:
        raise RecipeError(f"{layer.location}: {layer.type} needs {', '.join(missing)}. Add each.")
    return arguments


def _constructor_parameters(layer_class: type[nn.Module]) -> dict[str, inspect.Parameter]:
    # RNN, LSTM and GRU declare only *args and **kwargs, which they hand to their base class.
    recurrent = issubclass(layer_class, nn.RNNBase)
    signature = inspect.signature((nn.RNNBase if recurrent else layer_class).__init__)
    _, *items = signature.parameters.values()
    named = (each for each in items if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    parameters = {each.name: each for each in named if not each.name.startswith("_")}
    if recurrent:
        mode = parameters.pop("mode")
        if layer_class is nn.RNN:
            parameters["nonlinearity"] = mode.replace(name="nonlinearity", default="tanh")
    return parameters


def _as_argument(value: object, parameter: inspect.Parameter) -> object:
    """Convert by the parameter's declared type: torch stores most values without a look."""
    if value in (None, "None") and parameter.default is None:
        return None
    if parameter.name == "pattern":
        return value
    if parameter.name == "dtype":
        name = value.removeprefix("torch.") if isinstance(value, str) else value
        return _DTYPES[values.as_choice(name, _DTYPES)]
    if isinstance(parameter.default, bool):
        return values.as_flag(value)
    declared = set(re.findall(r"\w+", str(parameter.annotation)))
    if parameter.name == "device" or (isinstance(value, str) and declared & {"str", "Literal"}):
        return value
    if isinstance(value, str):
        value = _parse_text(value)
    if value is None:
        if declared & {"None", "NoneType", "Optional"}:
            return None
        raise FieldError("has no value. Give one, or remove the key.")
    if isinstance(value, list):
        return tuple(value)
    if "int" in declared and "float" not in declared:
        return values.as_integer(value)
    return value


def _parse_text(text: str) -> object:
    """Read what a Python programmer may type where no text is wanted: None, (3, 3) or "1e-5"."""
    if text == "None":
        return None
    if text.lower() in ("inf", "-inf", "infinity", "-infinity"):
        return float(text)
    if text.startswith("(") and text.endswith(")"):
        items = [values.parse_number(item.strip()) for item in text[1:-1].rstrip(", ").split(",")]
        if None not in items:
            return items
    if (number := values.parse_share(text)) is None:
        fix = "Write it like 784, 0.5 or [3, 3]; a recipe does no arithmetic."
        raise values.expected("no text here", text, fix)
    return number

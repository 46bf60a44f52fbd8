"""Prove that a subclass of nn.Linear computes nn.Linear's product, as Falcon's does.

Trying it on numbers proves nothing: it may clamp large ones, or change with a mode or a flag.
So its code must name nothing but its operands and a few operations, and is then run on symbols.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import types
from typing import Any

import torch
from torch import nn

_GLOBALS = (torch, nn, nn.functional, super)
_ATTRIBUTES = {"weight", "bias", "forward", "nn", "functional", "linear", "matmul", "add", "T", "t"}


class _Symbol:
    """A formula. It has no value, shape or dtype for code to branch on."""

    def __init__(self, formula: str) -> None:
        self.formula = formula

    def __matmul__(self, other: _Symbol) -> _Symbol:
        return _Symbol(f"({self.formula} @ {other.formula})")

    def __add__(self, other: _Symbol) -> _Symbol:
        return _Symbol("({} + {})".format(*sorted([self.formula, other.formula])))

    def t(self) -> _Symbol:
        return _Symbol(f"{self.formula}.T")

    def linear(self, weight: _Symbol, bias: _Symbol | None = None) -> _Symbol:
        return self @ weight.t() if bias is None else self @ weight.t() + bias

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError

    matmul, add, T = __matmul__, __add__, property(t)

    @classmethod
    def __torch_function__(cls, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        return getattr(cls, func.__name__)(*args, **(kwargs or {}))


def has_plain_forward(module: nn.Module) -> bool:
    cls = type(module)
    own = (vars(base) for base in cls.__mro__ if base not in nn.Linear.__mro__)
    forwards = [members["forward"] for members in own if "forward" in members]
    if not (isinstance(module, nn.Linear) and all(map(_is_closed, forwards))):
        return False
    input, weight = _Symbol("input"), _Symbol("weight")
    bias = None if module.bias is None else _Symbol("bias")
    bare: Any = object.__new__(cls)
    vars(bare).update(weight=weight, bias=bias)
    try:
        return bool(bare.forward(input).formula == input.linear(weight, bias).formula)
    except Exception:  # it does something that a symbol does not
        return False


def _is_closed(forward: Any) -> bool:
    """Whether the function can reach nothing but `self.weight`, `self.bias` and its one input."""
    if not isinstance(forward, types.FunctionType):
        return False
    code = forward.__code__
    outside = {each.argval for each in dis.get_instructions(code) if "GLOBAL" in each.opname}
    scope = {**vars(builtins), **forward.__globals__}
    return (
        len(inspect.signature(forward, follow_wrapped=False).parameters) == code.co_argcount == 2
        and set(code.co_freevars) <= {"__class__"}
        and not any(isinstance(constant, types.CodeType) for constant in code.co_consts)
        and all(any(scope.get(name) is known for known in _GLOBALS) for name in outside)
        and set(code.co_names) - outside <= _ATTRIBUTES
    )

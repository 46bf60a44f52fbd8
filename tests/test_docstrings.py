"""The docstring of each public name names its arguments, and has an example that runs."""

import doctest
import inspect
import re
from unittest import mock

import huggingface_hub
import pytest
import torch
from torch import nn

import sparselayers as sl
import sparselayers.functional as SF
import sparselayers.hf
import sparselayers.lightning
from sparselayers.pruning.methods import METHODS

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (sl, SF, sparselayers.hf, sparselayers.lightning)
    for name in module.__all__
    if callable(getattr(module, name))
}


def arguments_of(thing):
    is_exception = inspect.isclass(thing) and issubclass(thing, BaseException)
    if is_exception and not inspect.isfunction(thing.__init__):
        return set()
    parameters = inspect.signature(thing).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def arguments_of_torch_names_in(text):
    """A docstring may say that its arguments are "as in nn.X" or "as in F.x"."""
    names = set()
    for namespace, name in re.findall(r"\b(nn|F)\.(\w+)", text):
        mirrored = getattr(nn if namespace == "nn" else nn.functional, name, None)
        names |= set(re.findall(r"(\w+)(?: \(.*\))?:", inspect.getdoc(mirrored) or ""))
        if inspect.isclass(mirrored) or inspect.isfunction(mirrored):
            names |= arguments_of(mirrored)
    return names


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_named(name):
    parts = doctest.DocTestParser().parse(PUBLIC[name].__doc__ or "")
    prose = " ".join(part for part in parts if isinstance(part, str))
    named = set(re.findall(r"\w+", prose)) | arguments_of_torch_names_in(prose)
    assert arguments_of(PUBLIC[name]) - named == set()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    variables = {"torch": torch, "nn": nn, "sl": sl, "SF": SF, "__name__": "__main__"}
    finder = doctest.DocTestFinder(exclude_empty=False)
    own, *of_methods = finder.find(PUBLIC[name], name, module=False, globs=variables)
    assert own.examples, f"{name} has no >>> example"
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    with mock.patch.dict(METHODS):  # an example registers a method
        for docstring in (own, *of_methods):
            runner.run(docstring, out=report.append)
    assert not report, "".join(report)

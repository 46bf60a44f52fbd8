"""Show which backends work here, and how to get the others."""

from __future__ import annotations

import argparse
import platform
from importlib import metadata

import torch

from sparselayers import __version__
from sparselayers.nn import SparseLinear
from sparselayers.ops.backends import BACKENDS, use_backend
from sparselayers.ops.backends.choice import default_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if a device's default backend is missing, or any backend fails."


def run(arguments: argparse.Namespace) -> int:
    print(f"sparselayers {__version__}, torch {torch.__version__}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    versions = (each.version for each in metadata.distributions(name="transformers"))
    print(f"transformers: {next(versions, 'not installed')}")
    print(f"threads: {torch.get_num_threads()}")
    for backend in BACKENDS.values():
        for line in backend.describe():
            print(line)
    healthy = _check_backends(torch.device("cpu"), "cpu")
    if torch.cuda.is_available():
        healthy &= _check_backends(torch.device("cuda"), f"cuda ({torch.cuda.get_device_name()})")
    else:
        cause = "no GPU was found" if torch.version.cuda else "this torch is built without CUDA"
        print(f"\ncuda: {cause}")
    return 0 if healthy else 1


def _check_backends(device: torch.device, title: str) -> bool:
    print(f"\n{title}")
    healthy = True
    for name, backend in BACKENDS.items():
        is_default = name == default_backend(device)
        if reason := backend.why_missing(device):
            verdict, healthy = f"unavailable: {reason}", healthy and not is_default
        elif fault := _test_products(name, device):
            verdict, healthy = f"FAILED: {fault}", False
        else:
            verdict = "works"
        print(f"  {name + (' (default)' if is_default else ''):<24}{verdict}")
    return healthy


def _test_products(backend: str, device: torch.device) -> str | None:
    """Run all three products, and compare them with dense ones in float64."""
    try:
        layer = SparseLinear(45, 37, bias=False, sparsity=0.7, device=device)
        x = torch.randn(19, 45, device=device, requires_grad=True)
        upstream = torch.randn(19, 37, device=device)
        with use_backend(backend):
            output = layer(x)
        reference = (x.double() @ layer.to_dense().double().t()).float()
        actual, expected = (
            (result, *torch.autograd.grad(result, (x, layer.values), upstream))
            for result in (output, reference)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2)  # TF32 may be on
    except Exception as error:  # reporting any failure is this command's job
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None

"""The compiled library: that it is there, and what happens when it is not."""

import subprocess
import sys

import pytest

from sparselayers.ops.backends import native
from sparselayers.ops.backends.native import library

WITHOUT_LIBRARY = """
import sys, warnings
import torch
import sparselayers as sl
from sparselayers.ops.backends import native

native.__path__[:] = sys.argv[1:]
layer, x = sl.SparseLinear(30, 20), torch.randn(5, 30)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(3):
        torch.testing.assert_close(layer(x), layer.to_module()(x))
        layer(x).sum().backward()
print(*(warning.message for warning in caught), sep="\\n")
with sl.use_backend("dense"):
    torch.testing.assert_close(layer(x), layer.to_module()(x))
with sl.use_backend("native"):
    layer(x)
"""


def test_the_library_is_built():
    assert library.why_missing() is None
    assert native.instruction_set() in native.instruction_sets()


@pytest.mark.parametrize(("contents", "cause"), [(None, "was not built"), (b"x", "does not load")])
def test_without_it_the_slow_path_is_announced_once(tmp_path, contents, cause):
    if contents:
        (tmp_path / "libsparselayers_kernels.so").write_bytes(contents)
    command = [sys.executable, "-c", WITHOUT_LIBRARY, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    (warning,) = result.stdout.splitlines()
    assert "slow path" in warning
    assert cause in warning
    assert "compiler" in warning
    assert "the native backend was asked for" in result.stderr


def test_an_unknown_instruction_set_is_refused():
    before = native.instruction_set()
    with pytest.raises(ValueError, match=f"{before}.*got 'mmx'"):
        library.library().use("mmx")
    assert native.instruction_set() == before

"""A package of AOTInductor, loaded and called as docs/howto/deploy.md says."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import sparselayers as sl

FROM_TWO_THREADS = """
import sys
from concurrent.futures import ThreadPoolExecutor
import torch
import sparselayers

compiled = torch._inductor.aoti_load_package(sys.argv[1])
x, expected = torch.load(sys.argv[2])

with ThreadPoolExecutor(2) as threads:
    for output in threads.map(compiled, [x] * 200):
        torch.testing.assert_close(output, expected)
"""


@pytest.mark.slow
def test_two_threads_may_call_it(tmp_path):
    model = nn.Sequential(sl.SparseLinear(64, 32), sl.SparseLinear(32, 8)).eval()
    x, paths = torch.randn(4, 64), [str(tmp_path / name) for name in ("model.pt2", "data.pt")]
    program = torch.export.export(model, (x,))
    torch._inductor.aoti_compile_and_package(program, package_path=paths[0])
    torch.save((x, model(x).detach()), paths[1])
    # In a process of its own, since a deadlock holds the GIL.
    subprocess.run([sys.executable, "-c", FROM_TWO_THREADS, *paths], check=True, timeout=120)

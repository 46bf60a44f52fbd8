"""Seeded random graphs, compiled, against dense float64 on every instruction set."""

from random import Random

import pytest
import torch
from fused_models import Encoder, Network, prepared, relative_error

import sparselayers as sl
from sparselayers.ops.backends import native


@pytest.fixture(autouse=True)
def _restore_the_machine():
    library, threads = native.library.library(), torch.get_num_threads()
    before = library.instruction_set
    yield
    library.use(before)
    torch.set_num_threads(threads)


@pytest.mark.sweep(
    *(f"0-{kind}-{name}" for kind in ("Encoder", "Network") for name in ("float", "int8"))
)
@pytest.mark.parametrize("precision", ["float", "int8"])
@pytest.mark.parametrize("kind", [Encoder, Network])
@pytest.mark.parametrize("seed", range(6))
def test_a_random_graph_gives_the_dense_result(seed, kind, precision):
    random = Random(seed)
    model = kind(random)
    rule = {"targets": "*", "sparsity": random.choice([0.3, 0.6, 0.8])}
    calibration = [model.inputs(*kind.sizes[1])] if precision == "int8" else None
    model, dense = prepared(model, rule, calibration)
    cases = [model.inputs(*size) for size in kind.sizes]
    with torch.inference_mode():
        wide = [[t.double() if t.is_floating_point() else t for t in case] for case in cases]
        expected = [dense.double()(*case) for case in wide]
        eager = [model(*case) for case in cases]
        sl.compile(model)
        for instruction_set in native.instruction_sets():
            native.library.library().use(instruction_set)
            for case, right, before in zip(cases, expected, eager, strict=True):
                limit = 2e-6 if precision == "float" else 2 * relative_error(before, right)
                for threads in (1, 2, 5):
                    torch.set_num_threads(threads)
                    result = model(*case)
                    assert relative_error(result, right) < limit, (instruction_set, threads)
                    assert result.stride() == before.stride()
    for fusion in model.forward.fusions:
        assert fusion.calls == 1
        assert fusion.left.keys() <= {"where", "to"}

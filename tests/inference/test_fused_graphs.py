"""Seeded random graphs, compiled, against dense float64 on every instruction set."""

import contextlib
from random import Random

import pytest
import torch
from fused_models import Encoder, Network, prepared, relative_error
from torch import nn
from torch.nn import functional as F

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


class Tangle(nn.Module):
    """Random lines of code on earlier results, with views and writes in place among them."""

    LINES = (
        *["s.layers[{n}]({a})"] * 5,
        *("{a} + {b}", "{a} * {b}", "{a} - {b}", "2 - {a}", "{a} / 3", "{a} * s.vector"),
        *(
            "{a} + s.vector[:, None]",
            "{a}.add_({b})",
            "{a}.mul_(0.5)",
            "{a}.relu_()",
            "F.silu({a})",
        ),
        *("F.layer_norm({a}, (6,))", "{a}.transpose({i}, {j})", "{a}.contiguous()", "{a}.clone()"),
        *(
            "{a}.flatten({i})",
            "{a}.flatten(0, 1)",
            "{a}.unflatten(-1, (2, 3))",
            "{a}.unsqueeze({i})",
        ),
        *(
            "{a}.reshape({b}.shape)",
            "{a}.chunk(2, {i})[1]",
            "{a}.split([1, 5], -1)[{k}]",
            "{a}[{k}]",
        ),
        *("{a}.unbind({i})[{k}]", "s.convolution({a})", "s.norm({a})", "F.max_pool2d({a}, 2)"),
        "F.scaled_dot_product_attention({a}, {b}, {b})",
    )

    def __init__(self, random, x):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.convolution, self.norm = nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6).eval()
        self.vector, lines = nn.Parameter(torch.randn(6)), ["t0 = s.layers[0](x)"]
        while len(lines) < 20:
            a, b = (f"t{random.randint(max(len(lines) - 4, 0), len(lines) - 1)}" for _ in "ab")
            numbers = {
                name: random.randrange(n) for name, n in zip("nijk", (3, 4, 4, 2), strict=True)
            }
            line = f"t{len(lines)} = " + random.choice(self.LINES).format(a=a, b=b, **numbers)
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                self.function_of([*lines, line])(self, x)
                lines.append(line)
        self.lines, self.function = lines, self.function_of(lines)

    @staticmethod
    def function_of(lines):
        results = ", ".join(f"t{n}" for n in range(len(lines))[::-6])
        names = {"F": F}
        exec("\n ".join(["def function(s, x):", *lines, f"return {results},"]), names)
        return names["function"]

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.sweep("0", "1")
@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_random_code_gives_the_dense_result(seed):
    random = Random(seed)
    x = torch.randn(random.choice([(6, 6, 6), (4, 5, 6), (2, 6, 6, 6), (3, 6, 5, 6)]))
    model, dense = prepared(Tangle(random, x), 0.4)
    torch.testing.assert_close(
        sl.compile(model)(x), dense(x), rtol=1e-4, atol=1e-5, msg=str(model.lines)
    )
    assert model.forward.fusions[0].calls

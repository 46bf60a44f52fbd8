"""Time quantised sparse layers against dense int8 in torch and in ONNX Runtime, and against floats.

It needs onnx and onnxruntime. Inputs and results are float32, so the time includes quantising the
input. With one row, 16 layers take turns, so that their weights come from memory.
"""

from __future__ import annotations

import argparse
import copy
import functools
import importlib
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

import sparselayers as sl
from benchmarks.convolution import FORMATS, Shape
from benchmarks.rivals import onnx_session
from benchmarks.timing import interleaved, processor
from sparselayers.ops.backends.native import instruction_set

Forward = Callable[[Tensor], Tensor]
_LARGEST_ERROR = 0.05  # of the result's norm; rounding to int8 gives about 0.01
_CONVOLUTIONS = (
    Shape(64, 64, 3, 1, 56),
    Shape(256, 64, 1, 1, 56),
    Shape(128, 128, 3, 2, 56),
    Shape(128, 512, 1, 1, 28),
    Shape(256, 256, 3, 1, 14),
    Shape(2048, 512, 1, 1, 7),
)


def mask_for(structure: str, rows: int, cols: int) -> Tensor:
    """A random mask such as `8:16`, `1x4 70%` or `unstructured 50%`."""
    name, _, sparsity = structure.partition(" ")
    if not sparsity:
        kept, window = map(int, name.split(":"))
        windows = torch.rand(2**12, window).argsort(1) < kept
        return windows[torch.randint(2**12, (rows, cols // window))].flatten(1)
    width = 4 if name == "1x4" else 1
    is_kept = torch.rand(rows, cols // width) >= int(sparsity.removesuffix("%")) / 100
    return is_kept.repeat_interleave(width, 1)


def sparse_pair(source: nn.Module, structure: str, input: Tensor) -> tuple[nn.Module, nn.Module]:
    """The float sparse layer, and the int8 one, which is checked against it."""
    dense = copy.deepcopy(source)
    by_place = dense.weight.movedim(1, -1)
    by_place.mul_(mask_for(structure, len(by_place), by_place[0].numel()).view(by_place.shape))
    sparse = (sl.SparseLinear if isinstance(dense, nn.Linear) else sl.SparseConv2d).from_dense(
        dense
    )
    model = nn.Sequential(copy.deepcopy(sparse))
    sl.quantize(model)
    check(structure, model[0](input), dense(input))
    return sparse, model[0]


def check(name: str, result: Tensor, expected: Tensor) -> None:
    if not (error := (result - expected).norm() / expected.norm()) < _LARGEST_ERROR:
        raise AssertionError(f"{name} is wrong by {error:.1%} of the result's norm")


def side_by_side(layer: nn.Module, copies: int) -> Forward:
    """Copies that each take the input, so that together they can outgrow the caches."""
    layers = [layer, *(copy.deepcopy(layer) for _ in range(copies - 1))]
    return lambda input: [each(input) for each in layers][-1]


def torch_int8(source: nn.Linear, copies: int, engine: str) -> Forward:
    torch.backends.quantized.engine = engine
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated, and still the usual way
        model = torch.ao.quantization.quantize_dynamic(nn.Sequential(source), {nn.Linear})
        return side_by_side(model[0], copies)


def onnx_runtime_int8(source: nn.Linear, copies: int) -> Forward:
    """The fused op that its dynamic quantisation leads to, with all copies in one graph."""
    onnx = importlib.import_module("onnx")
    make, constant, floats = onnx.helper, onnx.numpy_helper.from_array, onnx.TensorProto.FLOAT
    scales = source.weight.abs().amax(1) / 127
    weight = (source.weight.t() / scales).round().to(torch.int8).contiguous()
    operands = [["x", f"w{i}", "scales", "", "bias"] for i in range(copies)]
    graph = make.make_graph(
        [
            make.make_node("DynamicQuantizeMatMul", names, [f"y{i}"], domain="com.microsoft")
            for i, names in enumerate(operands)
        ],
        "linear",
        [make.make_tensor_value_info("x", floats, ["rows", source.in_features])],
        [make.make_tensor_value_info(f"y{i}", floats, None) for i in range(copies)],
        [constant(scales.numpy(), "scales"), constant(source.bias.detach().numpy(), "bias")]
        # Equal weights would be shared, and stay in the caches.
        + [constant(weight.roll(i + 1 - copies, 0).numpy(), f"w{i}") for i in range(copies)],
    )
    opsets = [make.make_opsetid("", 17), make.make_opsetid("com.microsoft", 1)]
    session = onnx_session(
        make.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    )
    return lambda input: torch.from_numpy(session.run(None, {"x": input.numpy()})[-1])


def dense_int8(source: nn.Linear, input: Tensor, copies: int = 1) -> dict[str, Forward]:
    makers = {
        f"torch {engine}": functools.partial(torch_int8, engine=engine)
        for engine in ("onednn", "x86", "qnnpack")
        if engine in torch.backends.quantized.supported_engines
    }
    if "torch x86" in makers:
        makers.pop("torch qnnpack", None)  # it is made for Arm
    rivals = {}
    for name, make in (makers | {"ONNX Runtime": onnx_runtime_int8}).items():
        try:
            rivals[name] = make(source, copies)
        except (ImportError, RuntimeError) as error:
            print(f"without {name}: {error}")
        else:
            check(name, rivals[name](input), source(input))
    return rivals


def timed(forwards: dict[str, Forward], input: Tensor, rounds: int) -> dict[str, float]:
    calls = {name: functools.partial(forward, input) for name, forward in forwards.items()}
    return interleaved(calls, rounds)


def report(title: str, seconds: dict[str, float], rivals: list[str], copies: int = 1) -> None:
    """Each int8 layer's speed as a multiple of the fastest rival's, and of a float layer's."""
    print(f"\n{title}")
    fastest = min(seconds[name] for name in rivals)
    for name, time in seconds.items():
        if name.startswith("float "):
            continue
        line = f"  {name:18} {time / copies * 1e6:8.1f} µs  {fastest / time:5.2f} × dense int8"
        for other in ("nn.Linear", f"float {name}"):
            if other in seconds and name not in (*rivals, other):
                label = other.replace(name, "sparse")
                line += f"  {seconds[other] / time:5.2f} × {label}"
        print(line, flush=True)


def many_rows(rounds: int) -> None:
    for inputs, outputs in ((768, 3072), (3072, 768)):
        source, input = nn.Linear(inputs, outputs), torch.randn(512, inputs)
        forwards = dense_int8(source, input)
        rivals = list(forwards)
        forwards["dense"] = sl.quantize(nn.Sequential(copy.deepcopy(source)), dense=True)
        for structure in ("8:16", "4:16", "1x4 50%", "1x4 70%", "1x4 90%"):
            forwards[structure] = sparse_pair(source, structure, input)[1]
        for structure in (f"unstructured {sparsity}%" for sparsity in (50, 70, 90, 98)):
            pair = sparse_pair(source, structure, input)
            forwards[f"float {structure}"], forwards[structure] = pair
        report(f"{inputs} → {outputs}, 512 rows", timed(forwards, input, rounds), rivals)


def one_row(rounds: int, size: int = 4096, copies: int = 16) -> None:
    source, input = nn.Linear(size, size), torch.randn(1, size)
    forwards = dense_int8(source, input, copies)
    rivals = list(forwards)
    # A quarter as many take the same memory, and the time is scaled up below.
    forwards["nn.Linear"] = side_by_side(source, copies // 4)
    dense = sl.quantize(nn.Sequential(copy.deepcopy(source)), dense=True)
    forwards["dense"] = side_by_side(dense[0], copies)
    for structure in ("8:16", "4:16", "1x4 50%", "unstructured 50%", "unstructured 70%"):
        forwards[structure] = side_by_side(sparse_pair(source, structure, input)[1], copies)
    seconds = timed(forwards, input, rounds)
    seconds["nn.Linear"] *= 4
    report(f"{size} → {size}, one row, each of {copies} layers", seconds, rivals, copies)


def small_layers(rounds: int) -> None:
    for inputs, outputs, rows in ((64, 16, 1), (576, 576, 1), (576, 1536, 8), (768, 768, 1024)):
        source, input = nn.Linear(inputs, outputs), torch.randn(rows, inputs)
        forwards = dense_int8(source, input)
        rivals = list(forwards)
        for structure in ("8:16", "1x4 70%", "1x4 90%", "unstructured 70%"):
            forwards[structure] = sparse_pair(source, structure, input)[1]
        title = f"{inputs} → {outputs}, {rows} row{'s' * (rows > 1)}, in the caches"
        report(title, timed(forwards, input, rounds), rivals)


def convolutions(rounds: int) -> None:
    structures = ("1x4 70%", "1x4 90%", "unstructured 70%", "unstructured 90%", "2:4")
    print(f"\nA batch of 8, × the float sparse convolution: {', '.join(structures)}")
    for shape in _CONVOLUTIONS:
        source, input = shape.layer(None, "NCHW"), shape.images(1, "NCHW")[0]
        forwards: dict[str, Forward] = {}
        for structure in structures:
            pair = sparse_pair(source, structure, input)
            forwards[f"float {structure}"], forwards[structure] = pair
        for format in FORMATS:
            seconds = timed(forwards, shape.images(8, format)[0], rounds)
            gains = (f"{seconds[f'float {each}'] / seconds[each]:5.2f}" for each in structures)
            print(f"  {shape!s:24} {format:5}", *gains, flush=True)


def main() -> None:
    parts = {each.__name__: each for each in (many_rows, one_row, small_layers, convolutions)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(f"{processor()}, {instruction_set()}, {arguments.threads} threads")
    with torch.no_grad():
        for name in arguments.only:
            parts[name](arguments.rounds)


if __name__ == "__main__":
    main()

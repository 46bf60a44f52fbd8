import contextlib
import re
import sys

import pytest
import torch
import triton_interpreter
from common import float_instruction_sets
from hypothesis import HealthCheck, settings
from pretend_gpu import pretend

import sparselayers as sl
from sparselayers.ops.backends import BACKENDS, native

settings.register_profile(
    "quick",
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


# The contract asks for sums in float32, which cuBLAS makes only when told to.
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cudnn.allow_tf32 = False


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the contract suite runs")
    parser.addoption("--as-gpu", action="store_true", help="take the GPU's code on the CPU")
    parser.addoption(
        "--backends",
        default="native,torch,dense",
        help="the backends of the contract suite; one that is missing fails",
    )


def interprets_triton(config):
    is_asked_for = "triton" in config.getoption("backends").split(",")
    return is_asked_for and config.getoption("device") == "cpu"


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: left out unless --device names a real GPU")
    config.addinivalue_line("markers", "only_on(backend): left out unless --backends names it")
    config.addinivalue_line("markers", "slow: run by `make test-slow`, and not by `make test`")
    config.addinivalue_line("markers", "sweep(*ids): slow but for these cases, or else the first")
    if interprets_triton(config):
        triton_interpreter.start()


def mark_sweeps(items):
    """Leave to `make test` a sample of each sweep's cases, and mark the others as slow.

    A test of several backends or instruction sets runs only one case on each but the first.
    """
    first_backends, first_cases = {}, {}
    for item in items:
        if not hasattr(item, "callspec"):
            continue
        case, parameters = item.callspec.id, item.callspec.params
        backend = parameters.get("backend") or parameters.get("gpu_backend")
        is_first_backend = backend == first_backends.setdefault(item.function, backend)
        is_first_case = case == first_cases.setdefault((item.function, backend), case)
        if sweep := item.get_closest_marker("sweep"):
            is_sampled = case in sweep.args if sweep.args else is_first_backend and is_first_case
        else:
            is_sampled = is_first_backend or is_first_case
        if not is_sampled:
            item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    mark_sweeps(items)
    if not config.getoption("device").startswith("cuda"):
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]
    backends = config.getoption("backends").split(",")
    items[:] = [
        item for item in items if all(m.args[0] in backends for m in item.iter_markers("only_on"))
    ]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backends").split(",")
        is_integer = re.search("int8|quantiz", metafunc.definition.nodeid)
        sets = native.instruction_sets() if is_integer else float_instruction_sets()
        # Without the compiled library this leaves a bare "native", which then fails.
        natives = [f"native-{name}" for name in sets] or ["native"]
        variants = [each for name in names for each in (natives if name == "native" else [name])]
        metafunc.parametrize("backend", variants, indirect=True)
    if "gpu_backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backends").split(",")
        metafunc.parametrize("gpu_backend", [n for n in names if n != "native"], indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A run that asks for torch-sparse must not pass without it, so there a skip fails."""
    report = yield
    if report.skipped and "torch_sparse" in item.config.getoption("backends").split(","):
        report.outcome, report.longrepr = (
            "failed",
            f"skipped, which is a failure: {report.longrepr}",
        )
    return report


@pytest.fixture
def backend(request, device):
    """Runs the test once on each backend, and on each instruction set of the native one."""
    name, _, instruction_set = request.param.partition("-")
    if reason := BACKENDS[name].why_missing(device):
        pytest.fail(f"the {name} backend is missing: {reason}", pytrace=False)
    with sl.use_backend(name), contextlib.ExitStack() as stack:
        if instruction_set:
            library = native.library.library()
            stack.callback(library.use, library.instruction_set)
            library.use(instruction_set)
        yield name


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("device"))


@pytest.fixture
def gpu(request, device):
    """Takes the code that CUDA tensors take, on the CPU if that is the device."""
    with pytest.MonkeyPatch.context() as patch:
        if device.type == "cpu":
            is_there = "torch_sparse" in request.config.getoption("backends").split(",")
            pretend(patch, "torch_sparse" if is_there else "torch")
        yield


@pytest.fixture
def gpu_backend(request, gpu, device):
    """Runs the test once on each backend that a GPU has."""
    if reason := BACKENDS[request.param].why_missing(device):
        pytest.fail(f"the {request.param} backend is missing: {reason}", pytrace=False)
    with sl.use_backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _as_gpu(request):
    if request.config.getoption("as_gpu"):
        request.getfixturevalue("gpu")


@pytest.fixture
def assertions_raise(monkeypatch, device):
    """One that fails on a real GPU would leave it unusable for the tests that follow."""

    def check(condition, message):
        if not condition:
            raise RuntimeError(message)

    for name, module in list(sys.modules.items()) if device.type == "cuda" else ():
        if name.startswith("sparselayers.") and hasattr(module, "assert_async"):
            monkeypatch.setattr(module, "assert_async", check)


@pytest.fixture(autouse=True)
def _coarse_triton_blocks(request):
    """Only the tests of the kernels themselves have the interpreter take a GPU's blocks."""
    with pytest.MonkeyPatch.context() as patch:
        if interprets_triton(request.config) and not request.node.get_closest_marker("only_on"):
            triton_interpreter.coarsen(patch)
        yield


@pytest.fixture(autouse=True)
def _default_stance():
    """Tests that interrupt every call in turn also interrupt the code that restores the stance."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("default")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def deterministic():
    """torch's deterministic mode, which also fills uninitialized memory with NaN."""
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)

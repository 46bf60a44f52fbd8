"""torch's private names under plain ones, so that a new torch release is checked in one file.

A function is aliased and not wrapped, which costs no call and which torch.compile recognizes.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import Variable, forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils import _python_dispatch, _pytree

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Where torch's C functions are found. Windows knows a loaded library by its bare name, and unlike
# the other systems does not look for a symbol in the libraries that another one depends on.
LIBRARY_FILE = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
AOTPackageLoader = torch._C._aoti.AOTIModelPackageLoader
IncompatibleKeys = _IncompatibleKeys
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
# A module's attribute of this name is called in place of its hooks and its forward.
CALL_OVERRIDE = "_compiled_call_impl"
has_global_hooks = torch.nn.modules.module._has_any_global_hook
call_with_hooks = torch.nn.Module._call_impl

foreach_copy_, foreach_lerp_ = torch._foreach_copy_, torch._foreach_lerp_
make_wrapper_subclass = Tensor._make_wrapper_subclass
is_view = Tensor._is_view
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
stored_indices, stored_values = Tensor._indices, Tensor._values  # of COO, even if uncoalesced

is_any_autocast_enabled, autocast_off = torch._C._is_any_autocast_enabled, torch._C._DisableAutocast
subclass_functions_off = torch._C.DisableTorchFunctionSubclass
is_jit_tracing = torch._C._is_tracing
are_transforms_active = torch._C._are_functorch_transforms_active  # those of torch.func

current_backward_id = torch._C._current_graph_task_id
call_after_backward = Variable._execution_engine.queue_callback
_dispatch_mode_count, _has_storage = torch._C._len_torch_dispatch_stack, torch._C._has_storage
_is_functional = torch._is_functional_tensor


def version_if_counted(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Under torch.compile, torch 2.11 answers yes to its own function of this name."""
    return torch.compiler._is_exporting_flag


def is_fx_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def function_of(tensor: Tensor) -> type | None:
    """The autograd.Function that made `tensor`, if one did."""
    return getattr(tensor.grad_fn, "_forward_cls", None)


def holds_data(*tensors: Any) -> bool:
    """Whether the memory of each that is not None exists and means what it says."""
    for tensor in tensors:
        if (kind := type(tensor)) is Tensor:  # unlike a Parameter, it may be a wrapper of torch's
            if tensor.is_nested or tensor._is_zerotensor() or _is_functional(tensor):
                return False
        elif tensor is None:
            continue
        elif kind is not Parameter:
            return False
        if not _has_storage(tensor) or tensor.is_meta or tensor.is_neg():
            return False
    return True


def is_observed() -> bool:
    """Whether a tracer, transform or dispatch mode expects to see every operation."""
    return _dispatch_mode_count() > 0 or are_transforms_active() or is_jit_tracing()


def is_direct(*tensors: Any) -> bool:
    """Whether a backend may have these operands without torch's knowledge."""
    if is_dynamo_compiling() or is_observed() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors if torch.is_grad_enabled() else ():
        if getattr(tensor, "requires_grad", False):
            return False
    return holds_data(*tensors)


def without_grad_wrappers(indices: Tensor) -> Tensor:
    """Inside torch.func.grad even an integer tensor is a wrapper with no memory of its own."""
    while torch._C._functorch.is_gradtrackingtensor(indices):
        indices = torch._C._functorch.get_unwrapped(indices)
    return indices


def outside_transforms(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Leave torch.func's transforms for a while, unless one of them follows `tensor`."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or not are_transforms_active():
        return contextlib.nullcontext()
    return temporarily_clear_interpreter_stack()


@contextlib.contextmanager
def lasting_tensors() -> Iterator[None]:
    """Make ordinary tensors, fit for a cache, whatever mode the caller is in."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if are_transforms_active():
            stack.enter_context(torch._C._DisableFuncTorch())
        if _dispatch_mode_count():
            stack.enter_context(_python_dispatch._disable_current_modes())
        yield


@functools.cache
def spend_sparse_notices() -> None:
    """torch says once that CSR is in beta, and 2.11 that checks are off even if told so."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.sparse_csr_tensor([0, 1], [0], [1.0], (1, 1), device="cpu", check_invariants=False)


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def are_graph_trees_loaded() -> bool:
    """Whether torch.compile may be running CUDA graphs."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def expression_of(size: int | torch.SymInt) -> Any:
    """A traced size as a SymPy expression, or the int that it is."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def hint_of(size: int | torch.SymInt) -> int:
    """What a traced size was in the example. Unlike int(), this adds no guard."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def is_mutating_op(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable


def stance_setting(name: str) -> tuple[object, str, object]:
    """What set_stance assigns. Its constructor does so at once, which Ctrl-C could make lasting."""
    return torch._dynamo.eval_frame, "_stance", torch._dynamo.eval_frame.DynamoStance(name)


def tracing_errors() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def with_compiler_settings(function: Callable[..., _Result], **more: Any) -> Callable[..., _Result]:
    """Floats are constants, sizes that happen to be equal may differ, and new hooks are noticed."""
    sizes: Any = torch.fx.experimental._config
    dynamo = {"specialize_float": True, "skip_nnmodule_hook_guards": False, "recompile_limit": 64}
    patches = (  # unlike config.patch, these cost little enough for every call
        torch._dynamo.config._make_closure_patcher(**dynamo, **more),
        sizes._make_closure_patcher(use_duck_shape=False),
    )

    def call(*args: Any) -> _Result:
        reverts = [patch() for patch in patches]
        try:
            return function(*args)
        finally:
            for revert in reverts:
                revert()

    return call


def constant_when_compiled(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result]:
    """Like torch.compiler.assume_constant_result, but without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def uncompiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like torch.compiler.disable, but without importing the compiler, which takes seconds."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_dynamo_compiling() or is_compiler_loaded():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def assert_async(condition: Tensor, message: str) -> None:
    try:
        torch._assert_async(condition, message)
    except NotImplementedError:  # as on MPS in torch 2.11
        torch._assert_async(condition.cpu(), message)

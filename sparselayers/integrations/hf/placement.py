"""Give a loaded model the dtypes and devices that transformers would have given it."""

from __future__ import annotations

import functools
import re
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparselayers.nn.slot import Slot

DISK = "disk"


def planned_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Those of an empty model that was built in `dtype`, but for modules that need float32."""
    plan = model._get_dtype_plan(dtype)
    patterns = [(re.compile(name.replace("*", ".*")), own) for name, own in plan.items()]
    return {
        key: next((own for pattern, own in patterns if pattern.search(key)), tensor.dtype)
        for key, tensor in model.state_dict().items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
    }


def cast(model: Any, dtypes: Mapping[str, torch.dtype]) -> None:
    """`dtypes` has the keys of the dense model."""
    for key, dtype in dtypes.items():
        path, _, name = key.rpartition(".")
        slot = Slot(model.get_submodule(path), name)
        tensor = slot.parameter if slot.converted else getattr(slot.module, name, None)
        if isinstance(tensor, Tensor):
            tensor.data = tensor.data.to(dtype)


def move(model: Any, device_map: Mapping[str, Any]) -> None:
    """What the map offloads stays on the CPU, for accelerate to take."""
    if len(devices := set(device_map.values())) == 1:
        device_map = {"": devices.pop()}
    for path, module in model.named_modules():
        while path and path not in device_map:
            path = path.rpartition(".")[0]
        if (device := device_map.get(path, DISK)) != DISK:
            module._apply(functools.partial(Tensor.to, device=device), recurse=False)


def serve_offloaded(model: Any, tensors: Mapping[str, Tensor]) -> None:
    """Let accelerate's hooks find what transformers did not load, in the mapped files."""
    for module in model.modules():
        outer = vars(module).get("_hf_hook")
        for hook in getattr(outer, "hooks", [outer]):
            if hasattr(weights := getattr(hook, "weights_map", None), "dataset"):
                weights.dataset = ChainMap(weights.dataset, tensors)  # type: ignore[union-attr, arg-type]

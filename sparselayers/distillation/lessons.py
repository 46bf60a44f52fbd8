"""The classes that a Distillation pickled by version 0.1.0 names. Only its cache's size is kept."""

from torch import Tensor

from sparselayers.pruning.calibration.batches import tensors_in


class Lesson:
    outputs: Tensor
    blocks: dict[str, list[Tensor]]


class LessonCache:
    _free: float
    _lessons: dict[bytes, Lesson]

    def capacity(self) -> float:
        kept = [(each.outputs, each.blocks) for each in self._lessons.values()]
        return self._free + sum(tensor.nbytes for tensor in tensors_in(kept))

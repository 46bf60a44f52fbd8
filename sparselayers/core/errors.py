"""The errors that are part of the public interface."""


class RecipeError(ValueError):
    """A recipe cannot be read, or does not fit the model.

    >>> sl.sparsify(nn.Linear(4, 4), {"sparsity": 7})
    Traceback (most recent call last):
    sparselayers.RecipeError: ...
    """


class CheckpointError(ValueError):
    """A checkpoint cannot be read, or does not fit the model.

    >>> sl.save(sl.SparseLinear(4, 4), "layer.safetensors")
    >>> sl.load(nn.Linear(8, 8), "layer.safetensors")
    Traceback (most recent call last):
    sparselayers.CheckpointError: ...
    """

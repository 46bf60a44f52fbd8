"""The errors that are part of the public interface."""


class RecipeError(ValueError):
    """A recipe cannot be read, or does not fit the model."""


class CheckpointError(ValueError):
    """A checkpoint cannot be read, or does not fit the model."""

import pytest

from sparselayers.pruning import one_shot
from sparselayers.pruning.batches import as_batches
from sparselayers.pruning.one_shot import Split


@pytest.fixture(autouse=True)
def _calibrate_on_every_sample(monkeypatch):
    """The oracles here see all the data. tests/pruning/test_fidelity.py covers holding out."""
    monkeypatch.setattr(one_shot, "hold_out", lambda _, batches: Split(as_batches(batches)))

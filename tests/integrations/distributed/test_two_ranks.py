"""DDP and FSDP2 on two gloo processes. The checks themselves are in *_checks.py."""

import os
import subprocess
import sys

import pytest
import torch
from integrations.distributed import two_ranks
from torch import nn

import sparselayers as sl
from sparselayers.core.collectives import agree, average_
from sparselayers.nn.conversion.events import replica_group


def run_until_failure(names, folder):
    """How many of the checks passed on both ranks, and what the ranks printed."""
    environment = {**os.environ, **two_ranks.LOOPBACK, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    ranks = []
    for rank in "01":
        (folder / f"passed{rank}").touch()
        with open(folder / f"log{rank}", "w") as log:
            command = [sys.executable, "-m", two_ranks.__name__, rank, *names]
            ranks.append(subprocess.Popen(command, cwd=folder, env=environment, stderr=log))
    try:
        for process in ranks:
            process.wait(900)
    finally:
        for process in ranks:
            process.kill()
    passed = min((folder / f"passed{rank}").read_text().count("\n") for rank in "01")
    return passed, "\n".join((folder / f"log{rank}").read_text() for rank in "01")


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    """The output of each selected check that failed. One pair of processes runs all that pass."""
    names = [
        item.callspec.params["name"]
        for item in request.session.items
        if getattr(item, "function", None) is test_on_two_ranks
    ]
    failures = {}
    while names:
        passed, output = run_until_failure(names, tmp_path_factory.mktemp("ranks"))
        failures.update(dict.fromkeys(names[passed : passed + 1], output))
        names = names[passed + 1 :]
    return failures


@pytest.mark.sweep("rigl_matches_one_process", "loading_densifying_and_copying_after_the_wrap")
@pytest.mark.parametrize("name", two_ranks.CHECKS)
def test_on_two_ranks(failures, name):
    if name in failures:
        pytest.fail(failures[name], pytrace=False)


def test_collectives_are_the_identity_in_one_process():
    tensor = torch.arange(3.0)
    assert agree(tensor, "cpu") is tensor
    assert average_(tensor).tolist() == [0, 1, 2]
    assert replica_group(nn.Linear(2, 2)) is None


def test_the_first_fsdp_is_refused():
    """It needs an accelerator, so only the assignment by which it wraps a module is made here."""
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    with pytest.raises(RuntimeError, match="fully_shard"):
        setattr(nn.Module(), FSDP_WRAPPED_MODULE, nn.Sequential(sl.SparseLinear(4, 4)))

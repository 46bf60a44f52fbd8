"""Lightning and accelerate under DDP. The ranks are forked from a process that has not trained."""

import os
import subprocess
import sys

import pytest
from accelerate import debug_launcher
from common import assert_identical
from integrations.loops import accelerate_jobs, jobs, lightning_jobs
from torch.utils.data import DataLoader

import sparselayers as sl

ROWS = jobs.rows(64)


class Sharing(lightning_jobs.Module):
    def train_dataloader(self):
        return DataLoader(ROWS[self.global_rank :: 2], batch_size=4)


def with_lightning(name):
    """The models that are compared are those of the process that launched the ranks."""
    options = {"strategy": "ddp_fork", "devices": 2, "use_distributed_sampler": False}
    whole, resumed = Sharing(), Sharing()
    lightning_jobs.trainer_for(name, jobs.RECIPES[name], **options).fit(whole)
    trainer = lightning_jobs.trainer_for("resumed", jobs.RECIPES[name], **options)
    trainer.fit(resumed, ckpt_path=f"{name}/epoch=0.ckpt")
    assert_identical(resumed, whole)
    assert isinstance(whole.net[0], sl.SparseLinear)
    return whole.net


def with_accelerate():
    def run(**options):
        data = DataLoader(ROWS, batch_size=4)
        return accelerate_jobs.run(jobs.network(), jobs.GRADUAL, "state", data=data, **options)

    whole = run()
    jobs.assert_like_twin(whole.module, jobs.twin(ROWS.split(16) * 3))
    assert_identical(run(resume=True), whole)


@pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")
@pytest.mark.slow
def test_two_ranks_train_like_one_masked_twin_and_resume_exactly(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    run = subprocess.run([sys.executable, __file__], timeout=900, **options)
    assert run.returncode == 0, run.stderr


if __name__ == "__main__":
    jobs.adamw(jobs.network())  # the first optimizer imports much, which each rank would repeat
    debug_launcher(with_accelerate)
    with_lightning("rigl")
    jobs.assert_like_twin(with_lightning("magnitude"), jobs.twin(ROWS.split(16) * 3))

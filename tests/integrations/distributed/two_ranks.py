"""One of two gloo processes. Starting them is slow, so they run many checks in turn."""

import datetime
import sys
from pathlib import Path

import torch.distributed as dist
from integrations.distributed import ddp_checks, experts_checks, fsdp_checks  # noqa: F401  (fill CHECKS)
from integrations.distributed.checks import CHECKS

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def main(rank, names):
    timeout = datetime.timedelta(seconds=100)
    store = Path("store").resolve().as_uri()
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    for name in names or CHECKS:
        function, options = CHECKS[name]
        # A failure ends this process, and with it the other: they may be out of step.
        function(rank, **options)
        dist.barrier()
        with open(f"passed{rank}", "a") as passed:
            print(name, file=passed)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

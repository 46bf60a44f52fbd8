"""Keep sparse layers the same on every rank. Importing this starts watching DDP and FSDP2."""

from sparselayers.integrations.distributed import fsdp  # noqa: F401
from sparselayers.integrations.distributed.collectives import agree, average_
from sparselayers.integrations.distributed.ddp import replica_group

__all__ = ["agree", "average_", "replica_group"]

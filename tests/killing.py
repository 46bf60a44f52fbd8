"""Kill a forked process while it moves and removes files."""

import itertools
import os
import signal
import warnings

import torch


def is_killed(work, *, after, when=lambda *arguments: True):
    """Run `work` until it has renamed or unlinked `after` times. False if it ends sooner."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    calls = itertools.count()

    def counting(real):
        def call(*arguments, **options):
            if when(*arguments) and next(calls) == after:
                os.kill(os.getpid(), signal.SIGKILL)
            real(*arguments, **options)

        return call

    try:
        os.rename, os.unlink = counting(os.rename), counting(os.unlink)
        work()
        os._exit(0)
    finally:
        os._exit(1)

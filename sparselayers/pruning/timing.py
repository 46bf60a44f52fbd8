"""Time several candidates in turns, so that other load on the machine slows them alike."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import torch

_Key = TypeVar("_Key")


def time_call(
    call: Callable[[], object], devices: Collection[torch.device], shortest: float = 0.0
) -> float:
    """The seconds of one call. It is repeated until `shortest` seconds have passed."""

    def now() -> float:
        for device in devices:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
        return time.perf_counter()

    start, count, elapsed = now(), 0, 0.0
    while elapsed < shortest or not count:
        call()
        count, elapsed = count + 1, now() - start
    return elapsed / count


def time_in_turns(
    timers: dict[_Key, Callable[[], float]],
    rounds: Iterable[int],
    shortest: float = 0.0,
    hopeless: float = math.inf,
) -> dict[_Key, list[float]]:
    """What each timer returns after a warm-up. A round repeats until `shortest` seconds are over.

    After two rounds, a timer that is `hopeless` times slower than the best is removed from
    `timers`. A timer may also remove itself.
    """
    for timer in list(timers.values()):  # this builds the backends' indices and kernels
        timer()
    times: dict[_Key, list[float]] = {key: [] for key in timers}
    for number in rounds:
        end, is_over = time.perf_counter() + shortest, False
        while not is_over:
            for key in list(timers if number % 2 else reversed(timers)):
                times[key].append(timers[key]())
            is_over = time.perf_counter() >= end
        best = min(min(times[key]) for key in timers)
        for key in [key for key in timers if number and min(times[key]) > hopeless * best]:
            del timers[key]
    return {key: times[key] for key in timers}

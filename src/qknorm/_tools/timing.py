"""Timing several functions side by side. In each round, a clock takes one sample of each."""

import gc
import statistics
import time
import timeit
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias, TypeVar

Key = TypeVar("Key", bound=Hashable)
Setting: TypeAlias = Callable[[Key], AbstractContextManager[object]]
Clock: TypeAlias = Callable[[Callable[[], object]], float]

_SAMPLE_SECONDS, _SHORT_SAMPLE_SECONDS = 0.008, 0.003
_NEEDS_NO_WARM_UP = 0.02
_SLOW_SECONDS = 0.04  # a function this slow gets only `_SLOW_ROUNDS` samples
_SLOW_ROUNDS = 3


def interleaved(functions: Mapping[Key, Callable[[], object]], rounds: int) -> dict[Key, float]:
    """Seconds per call: the median of `in_rounds`."""
    return {key: statistics.median(times) for key, times in in_rounds(functions, rounds).items()}


def in_rounds(
    functions: Mapping[Key, Callable[[], object]],
    rounds: int,
    setting: Setting[Key] = nullcontext,
    clock: Clock | None = None,
    *,
    one_pool: bool = False,
) -> dict[Key, list[float]]:
    """Seconds per call in each round, in which every function runs inside `setting(key)`.

    The default clock is the host's, over many calls. With it, slow functions sit out some rounds.
    Functions that all run on `one_pool` of threads need not wait for each other's to go idle.
    """
    samples: dict[Key, list[float]] = {key: [] for key in functions}
    gc.collect()
    gc.disable()
    try:
        for round_ in range(rounds):
            for key in list(functions)[:: -1 if round_ % 2 else 1]:
                slow = clock is None and round_ > 0 and min(samples[key]) > _SLOW_SECONDS
                if slow and round_ % max(1, (rounds - 1) // (_SLOW_ROUNDS - 1)):
                    continue
                with setting(key):
                    if not one_pool:
                        _wait_until_idle()
                    samples[key].append((clock or _sample)(functions[key]))
    finally:
        gc.enable()
    return samples


def one_call(function: Callable[[], object]) -> float:
    """The clock for steps that take up to seconds, and differ little."""
    gc.collect(0)  # all that is new since the rounds began
    return timeit.timeit(function, number=1)


def short_sample(function: Callable[[], object]) -> float:
    """The clock for hundreds of functions on one pool of threads."""
    if (warm_up := timeit.timeit(function, number=1)) > _NEEDS_NO_WARM_UP:
        return warm_up
    times: list[float] = []
    while sum(times) < _SHORT_SAMPLE_SECONDS:
        times += timeit.repeat(function, number=1, repeat=max(1, len(times)))
    return statistics.median(times)


def _sample(function: Callable[[], object]) -> float:
    """Warm the caches, the allocator and the thread pool, then take the median of some calls."""
    clock = time.perf_counter
    start, warm_ups = clock(), 0
    while (elapsed := clock() - start) < _SAMPLE_SECONDS / 2 or (
        warm_ups < 3 and elapsed < _SLOW_SECONDS
    ):
        function()
        warm_ups += 1
    batch = max(1, int(2e-4 * warm_ups / elapsed))  # so that reading the clock does not count
    times: list[float] = []
    while (spent := sum(times)) < _SAMPLE_SECONDS or (len(times) < 3 and spent < _SLOW_SECONDS):
        start = clock()
        for _ in range(batch):
            function()
        times.append(clock() - start)
    return statistics.median(times) / batch


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, on the cores that the next sample needs."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)  # Linux books a running thread's time once a tick, every 4 ms
        if time.process_time() - before < 0.001:
            return

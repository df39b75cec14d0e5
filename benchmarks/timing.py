"""Times rivals in turns, so that a noisy machine slows them alike."""

import time
from collections.abc import Callable, Sequence


def best_seconds(sides: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    best = [float("inf")] * len(sides)
    for _ in range(rounds):
        for number, side in enumerate(sides):
            began = time.perf_counter()
            side()
            best[number] = min(best[number], time.perf_counter() - began)
    return best

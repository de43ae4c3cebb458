"""Timed turns and interleaved rounds."""

import math
import time


def measure_seconds(function, *args):
    start_time = time.perf_counter()
    function(*args)
    return time.perf_counter() - start_time


class RateMeter:
    """Measures the operations per second of `run(count)`, with counts that `multiple` divides."""

    def __init__(self, run, multiple=256):
        self.run, self.multiple = run, multiple
        run(multiple)  # warm-up
        self.rate = multiple / measure_seconds(run, multiple)

    def __call__(self, seconds):
        """Return the rate in one turn, whose count the previous rate scales to last `seconds`."""
        count = self.multiple * math.ceil(self.rate * seconds / self.multiple)
        self.rate = count / measure_seconds(self.run, count)
        return self.rate


def repeat_call(function, *args):
    """Return a function that calls `function(*args)` `count` times."""

    def run(count):
        for _ in range(count):
            function(*args)

    return run


def measure_rounds(names, measure, round_count):
    """Return {name: [measure(name) in each round]}. The order is reversed in every other round."""
    results = {name: [] for name in names}
    for round_index in range(round_count):
        for name in reversed(results) if round_index % 2 else results:
            results[name].append(measure(name))
    return results

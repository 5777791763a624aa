"""Threads are added for work that waits, and not for work that computes."""

import threading
import time

from slurm_scratch.staging import parallel


def test_work_that_waits_gets_more_threads_and_keeps_its_order():
    workers, enough = parallel.Growing(most=16), threading.Event()

    def wait(item):
        enough.wait(0.03)
        return item

    for expected, result in enumerate(parallel.ordered(wait, range(2000), workers)):
        assert result == expected
        if workers.count == 16:
            enough.set()
    assert (workers.count, result) == (16, 1999)


def test_work_that_computes_stays_on_the_callers_thread():
    def compute(_):
        start = time.thread_time()
        while time.thread_time() < start + 0.01:
            pass
        return threading.current_thread()

    assert set(parallel.ordered(compute, range(20), parallel.Growing())) == {threading.current_thread()}

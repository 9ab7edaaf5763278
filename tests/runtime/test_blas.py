"""BLAS has one thread while our threads use it, and its own number again afterwards."""

import subprocess
import sys

# In a process of its own, since the tests' may have limited BLAS to one thread already.
SCRIPT = """
import threading
import numpy
from threadpoolctl import threadpool_info
from camels_lake.runtime.blas import _libraries, _in_new_thread, one_blas_thread

def counts():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

_in_new_thread(lambda: _libraries().limit(limits=3))
before, seen = counts(), []
entered, first_has_left = threading.Event(), threading.Event()

def outlast_the_first():
    with one_blas_thread():
        entered.set()
        first_has_left.wait()
        seen.append(counts())

other = threading.Thread(target=outlast_the_first)
with one_blas_thread(), one_blas_thread():
    seen.append(counts())
    other.start()
    entered.wait()
first_has_left.set()
other.join()
assert seen == [{1} if before else set()] * 2, seen
assert counts() == before != {1}, (counts(), before)
"""


def test_the_limit_lasts_until_the_last_thread_leaves():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

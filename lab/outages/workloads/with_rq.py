"""RQ's producer and worker.

The worker does not fork. A forking one logs in anew for each job, and so could do no job after a
rotation even on a direct connection.
"""

import os
import sys

from rq import Queue, SimpleWorker
from workload import connect, do_job, produce


def open_lane():
    queue = Queue(connection=connect())
    # RQ compresses its jobs, and only random padding keeps its size.
    return lambda job, padding: queue.enqueue(do_job, job, os.urandom(len(padding)))


if sys.argv[1] == "work":
    SimpleWorker(["default"], connection=connect()).work()
else:
    produce(open_lane)

"""Time the same work in processes that take turns, so that a busy machine slows them alike."""

import statistics
import subprocess
import sys
import time


def serve(work, calls):
    """In a worker: for each line on standard input, print the seconds that one call takes."""
    for _ in range(calls):
        work()
    print("ready", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        print((time.perf_counter() - start) / calls, flush=True)


def take_turns(commands, rounds, pause=0.0):
    """For each worker, the medians of its time and of its ratio to the first worker's."""
    workers = []
    for command in commands:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers.append(subprocess.Popen(command, text=True, **pipes))
        if workers[-1].stdout.readline() != "ready\n":
            sys.exit(f"This failed: {' '.join(command)}")

    def measure(worker):
        time.sleep(pause)
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    table = [list(map(measure, workers)) for _ in range(rounds)]
    for worker in workers:
        worker.communicate()
    return [
        (
            statistics.median(row[column] for row in table),
            statistics.median(row[column] / row[0] for row in table),
        )
        for column in range(len(workers))
    ]

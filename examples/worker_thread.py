"""Plan on a worker thread, so that the thread which delivers observations never waits.

python examples/worker_thread.py demo/demo.bundle demo/start.npy demo/goal.npy
"""

import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from mtid_runtime import MtidError, Plan, Planner


def report(finished: Future[Plan]) -> None:
    try:
        print(" > ".join(finished.result().steps))
    except MtidError as error:
        print(f"No plan: {error}", file=sys.stderr)


def main(bundle: str, start_file: str, goal_file: str) -> None:
    goal = np.load(goal_file)
    with Planner.load(bundle) as planner, ThreadPoolExecutor(max_workers=1) as worker:
        planning: Future[Plan] | None = None
        for _ in range(10):  # stands for your sensor's callback
            observation = np.load(start_file)
            # While a plan is under way, drop the observation: a queue would only go stale.
            if planning is None or planning.done():
                planning = worker.submit(planner.plan, observation, goal)
                planning.add_done_callback(report)
            time.sleep(1 / 30)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])

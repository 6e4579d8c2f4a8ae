"""Parts of the GPU check that go wrong as their names say, in a process of their own."""

import atexit
import json
import os
import time


def attempt(job, name):
    print("in", name, flush=True)
    if name == "hangs":
        time.sleep(600)
    if name == "dies":
        os._exit(134)
    if name == "dies at exit":
        atexit.register(os._exit, 134)
    return json.dumps({"status": "passed", "summary": "Fine."})

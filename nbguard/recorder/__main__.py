"""Run as a script under `python -I -S`, which keeps the user's start-up hooks and the probes out of it."""

import json
import os
import sys

if __name__ == "__main__":
    config = json.loads(sys.stdin.buffer.readline())
    sys.path += [os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))), *config["path"]]

    from nbguard.recorder.loop import main

    main(config)

"""Graphile Worker, on Node. `tuning` is how many jobs it prefetches."""

import json
import os
import subprocess
from dataclasses import asdict
from pathlib import Path

from case import expect
from servers import GRAPHILE


def measure(case, url):
    command = ["node", Path(__file__).with_suffix(".cjs"), url, json.dumps(asdict(case))]
    env = os.environ | {"NODE_PATH": str(GRAPHILE.parent)}
    output = subprocess.check_output(command, env=env, timeout=300)
    answer = json.loads(output.splitlines()[-1])
    expect("jobs that ran", answer["distinct"], case.jobs)
    return case.jobs / answer["seconds"]

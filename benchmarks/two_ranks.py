"""Runs a PyTorch benchmark as two ranks in network namespaces."""

import os
import subprocess
import sys
from pathlib import Path

from namespaces import INTERFACE, network


def launch(arguments, rate="1gbit"):
    """Returns the exit status. An empty rate leaves the link as fast as the machine."""
    with network(2, rate) as made:
        commands = [made.torch_command(node, [sys.executable, *arguments]) for node in (0, 1)]
        ranks = [subprocess.Popen(command) for command in commands]
        return max(abs(rank.wait()) for rank in ranks)


def link_bytes():
    """What this rank's link has sent, with TCP's headers."""
    return int(Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes").read_text())


def say(text):
    if os.environ["RANK"] == "0":
        print(text, flush=True)

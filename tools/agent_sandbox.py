"""Runs what a model may have written, with a scratch folder and nothing else to change or reach.

Run as a program, it is the sandbox's first step: `agent_sandbox.py DESCRIPTOR COMMAND...` opens a port in the new
network namespace, hands it out through that socket, and becomes the command.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

PORT = 8000
# The same in every run, since agents put it in their prompts.
HOME = Path("/tmp/home")
PROJECT = HOME / "project"
DEWAR = Path("/tmp/dewar")


def run(
    command: list[str],
    home: Path,
    seconds: float,
    hidden: Path,
    dewar: Path | None = None,
    listen: Callable[[socket.socket], None] = lambda _: None,
) -> subprocess.CompletedProcess[str]:
    """`listen` gets the only socket that the command can reach. A command that runs out of time gets the status 124."""
    ours, theirs = socket.socketpair()
    walls = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--ro-bind", "/", "/"]
    walls += ["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/run", "--tmpfs", str(hidden), "--tmpfs", "/tmp"]
    walls += ["--bind", str(home), str(HOME), "--chdir", str(PROJECT), "--ro-bind", __file__, "/tmp/enter.py"]
    walls += ["--ro-bind", str(dewar), str(DEWAR)] if dewar else []
    enter = [sys.executable, "/tmp/enter.py", str(theirs.fileno()), "timeout", "--kill-after=5", str(seconds)]
    environment = {"HOME": str(HOME), "PATH": os.environ["PATH"], "LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}
    with ours, theirs:
        process = subprocess.Popen(
            ["bwrap", *walls, *enter, *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=environment,
            pass_fds=[theirs.fileno()],
        )
        theirs.close()
        descriptors = socket.recv_fds(ours, 1, 1)[1]
    if not descriptors:
        raise RuntimeError(f"the sandbox did not start: {process.communicate()[1]}")
    with socket.socket(fileno=descriptors[0]) as listener:
        listen(listener)
        stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as out, socket.create_server(("127.0.0.1", PORT)) as port:
        socket.send_fds(out, [b"."], [port.fileno()])
    os.execvp(sys.argv[2], sys.argv[2:])

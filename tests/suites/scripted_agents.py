"""Runs real agents through their launchers, against the real server with a script in place of a model.

Each runs in a network namespace of its own, which needs root, with an empty environment and a fresh home.
`DEWAR_TEST_AGENTS` lists the folders that hold them, as PATH does. `DEWAR_TEST_NEXT_AGENTS` lists those of
OpenCode 2 and pi 1, whose programs have the same names as their forerunners.
"""

import contextlib
import json
import os
import shutil
import subprocess
import threading

from conftest import BUILD, DEWAR
from network import namespace

# Agents expand variables in some of their settings.
KEY = "se$ame"


def call(name, **arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def after_thought(request, thought, text):
    return text if request["prompt"].endswith("</think>\n\n") else f"{thought}\n</think>\n\n{text}"


class Machine:
    """`release` is an agent's name, with `-next` for its later line."""

    def __init__(self, name, home, release):
        self.name, self.home, self.project, self.agent = name, home, home / "project", release.removesuffix("-next")
        folders = [os.environ["DEWAR_TEST_AGENTS"], os.path.dirname(shutil.which("node")), "/usr/bin:/bin"]
        if release.endswith("-next"):
            folders.insert(0, os.environ["DEWAR_TEST_NEXT_AGENTS"])
        self.start = [
            "ip",
            "netns",
            "exec",
            name,
            "env",
            "-i",
            f"HOME={home}",
            f"PATH={':'.join(folders)}",
            "LANG=C.UTF-8",
        ]
        self.project.mkdir(exist_ok=True)

    def write(self, files):
        for path, text in files.items():
            (self.home / path).parent.mkdir(parents=True, exist_ok=True)
            (self.home / path).write_text(text)

    def run(self, *command, timeout=300):
        # Into files, since a background process would keep a pipe open.
        with open(self.home / "out.txt", "w+") as out, open(self.home / "err.txt", "w+") as err:
            command = [*self.start, *map(str, command)]
            done = subprocess.run(
                command, cwd=self.project, stdin=subprocess.DEVNULL, stdout=out, stderr=err, timeout=timeout
            )
        done.stdout, done.stderr = ((self.home / name).read_text() for name in ["out.txt", "err.txt"])
        return done

    def launch(self, *arguments, timeout=300):
        return self.run(f"DEWAR_API_KEY={KEY}", DEWAR, self.agent, *arguments, timeout=timeout)

    @contextlib.contextmanager
    def serving(self, model, context, answer):
        """Gives the port of a server whose replies come from `answer`."""

        def direct():
            for line in server.stdout:
                print(json.dumps(answer(json.loads(line))), file=server.stdin, flush=True)

        command = [*self.start, f"DEWAR_API_KEY={KEY}", BUILD / "examples/scripted", model, str(context)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            try:
                port = int(server.stdout.readline())
                threading.Thread(target=direct, daemon=True).start()
                yield port
            finally:
                server.kill()


@contextlib.contextmanager
def machine(home, release):
    with namespace() as name:
        yield Machine(name, home, release)

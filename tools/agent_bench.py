"""Run a real coding agent on small tasks against a running server, and count those that it solves.

    agent_bench.py --url http://127.0.0.1:8000 [--agent pi] [--out DIR] [TASK ...] [-- AGENT ARGUMENTS]

Any server that has the agent's API will do. The agent, `dewar` (for its launcher) and bubblewrap must be on the PATH.
Each task runs in a scratch folder and a network namespace of its own, with the rest of the disk read-only.

A task is a file in agent_tasks/. Its `check` is a Python program that runs in the project once the agent has ended,
with its output as `answer`. Its `solution` is a shell script that passes. No setting is tuned on a `held_out` task.

DIR gets each task's requests and replies, which `dewar bench --suite agent --runs DIR` replays.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
import time
import tomllib
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import agent_sandbox as sandbox
from agent_relay import Relay

TASKS = Path(__file__).resolve().with_name("agent_tasks")
# How each agent works on one task without a terminal. The sandbox stands in for the agents' own.
AGENTS = {
    "pi": ["-p"],
    "claude": ["--allowedTools", "Bash", "--permission-mode", "acceptEdits", "-p"],
    "codex": ["exec", "--skip-git-repo-check", "-c", 'sandbox_mode="danger-full-access"'],
    "opencode": ["run", "--title", "task"],
    "aider": ["--yes-always", "--no-git", "--no-check-update", "--no-analytics", "--no-show-model-warnings", "-m"],
    "hermes": ["chat", "--quiet", "--query"],
}
BEFORE_CHECK = """
import subprocess, sys
answer = open("../answer.txt").read()
def run(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout.strip()
"""


@dataclass(frozen=True)
class Task:
    name: str
    prompt: str
    files: dict[str, str]
    check: str
    solution: str
    held_out: bool = False

    def lay_out(self, home: Path) -> None:
        for name, text in self.files.items():
            path = home / sandbox.PROJECT.name / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")

    def is_solved(self, home: Path, answer: str) -> bool:
        (home / "answer.txt").unlink(missing_ok=True)
        (home / "answer.txt").write_text(answer, encoding="utf-8")
        return sandbox.run([sys.executable, "-c", BEFORE_CHECK + self.check], home, 30, TASKS).returncode == 0


def tasks() -> list[Task]:
    found = [Task(path.stem, **tomllib.loads(path.read_text("utf-8"))) for path in sorted(TASKS.glob("*.toml"))]
    return sorted(found, key=lambda task: task.held_out)


def attempt(task: Task, args: argparse.Namespace, model: dict[str, Any]) -> dict[str, Any]:
    command = [str(sandbox.DEWAR), args.agent, "--port", str(sandbox.PORT), "--", *args.agent_arguments]
    # aider edits only the files that it is given.
    command += [*AGENTS[args.agent], task.prompt, *(task.files if args.agent == "aider" else [])]
    relay, began = Relay(args.url, model, args.turns), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        task.lay_out(Path(scratch))
        done = sandbox.run(command, Path(scratch), args.timeout, TASKS, Path(args.dewar).resolve(), relay.listen)
        seconds = time.monotonic() - began
        relay.stop()
        if not relay.turns:
            raise SystemExit(f"{args.agent} sent no request:\n{done.stdout}{done.stderr}")
        outcome = {"solved": task.is_solved(Path(scratch), done.stdout), "seconds": seconds, "status": done.returncode}
    return {
        "version": 1,
        "task": task.name,
        **outcome,
        "stdout": done.stdout,
        "stderr": done.stderr,
        "turns": relay.turns,
    }


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", required=True, type=lambda url: url.rstrip("/").removesuffix("/v1"))
    parser.add_argument("--agent", choices=AGENTS, default="pi")
    parser.add_argument("--dewar", default=shutil.which("dewar"), help="the program whose launcher sets the agent up")
    parser.add_argument("--context", type=int, help="in tokens, if the server does not say")
    parser.add_argument("--turns", type=int, default=10, help="the most requests for a task (default: 10)")
    parser.add_argument("--timeout", type=float, default=900, help="the most seconds for a task (default: 900)")
    parser.add_argument("--tuning", action="store_true", help="leave the held-out tasks out")
    parser.add_argument("--out", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="TASK", help="default: all")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    args.agent_arguments = sys.argv[split + 1 :]
    for unknown in set(args.names) - {task.name for task in tasks()}:
        parser.error(f"there is no task {unknown}; see {TASKS}")
    for program in ["bwrap", args.agent, args.dewar or "dewar"]:
        if not shutil.which(program):
            parser.error(f"{program} is not on the PATH")
    return args


def served_model(args: argparse.Namespace) -> dict[str, Any]:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{args.url}/v1/models") as response:
            model = json.load(response)["data"][0]
    except (OSError, ValueError, LookupError) as cause:
        raise SystemExit(f"{args.url}/v1/models lists no model: {cause}") from None
    return {"id": Path(model["id"]).name, "max_model_len": args.context or model.get("max_model_len", 32768)}


def main() -> None:
    args = arguments()
    model, solved = served_model(args), {}
    for task in tasks():
        if args.names and task.name not in args.names or args.tuning and task.held_out:
            continue
        run = attempt(task, args, model)
        solved[task.name, task.held_out] = run["solved"]
        verdict, remark = "solved" if run["solved"] else "failed", "held out" if task.held_out else ""
        print(
            f"{task.name:22}{verdict}{len(run['turns']):4} turns{run['seconds']:6.0f} s  {remark}".rstrip(), flush=True
        )
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
            (args.out / f"{task.name}.json").write_text(json.dumps(run, indent=1) + "\n")
    for label, held_out in [("For tuning", False), ("Held out", True)]:
        if results := [is_solved for (_, kind), is_solved in solved.items() if kind == held_out]:
            print(f"{label}: {sum(results)} of {len(results)} solved")


if __name__ == "__main__":
    main()

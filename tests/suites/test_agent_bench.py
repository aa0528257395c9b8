"""The agent benchmark's tasks can be failed and passed, and its sandbox holds."""

import socket
import sys

import agent_bench
import agent_sandbox
import pytest

pytestmark = pytest.mark.slow

TASKS = agent_bench.tasks()


def run(home, *command):
    return agent_sandbox.run(list(command), home, 30, agent_bench.TASKS)


def test_a_third_of_the_tasks_is_held_out():
    assert len(TASKS) >= 12 and 3 * sum(task.held_out for task in TASKS) >= len(TASKS)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_a_check_passes_only_after_the_solution(task, tmp_path):
    task.lay_out(tmp_path)
    assert not task.is_solved(tmp_path, "It is done.") and not task.is_solved(tmp_path, task.prompt)
    done = run(tmp_path, "sh", "-ec", task.solution)
    assert done.returncode == 0 and task.is_solved(tmp_path, done.stdout), done


def test_the_sandbox_hides_the_answers_the_disk_and_the_machines_ports(tmp_path):
    TASKS[0].lay_out(tmp_path)
    assert run(tmp_path, "touch", "mine").returncode == 0 and (tmp_path / "project/mine").exists()
    assert run(tmp_path, "ls", "-A", str(agent_bench.TASKS)).stdout == ""
    assert run(tmp_path, "test", "-w", agent_bench.__file__).returncode == 1
    with socket.create_server(("127.0.0.1", 0)) as outside:
        reach = f"import socket; socket.create_connection({outside.getsockname()})"
        assert "ConnectionRefusedError" in run(tmp_path, sys.executable, "-c", reach).stderr

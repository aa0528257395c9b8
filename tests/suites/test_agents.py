"""Real coding agents edit a file, through their launchers and the real server.

A script supplies the tokens behind Qwen3.6's template. Each agent runs in a network namespace of its own, which needs
root, with an empty environment and a fresh home. `DEWAR_TEST_AGENTS` lists the folders that hold them, as PATH does.
"""

import contextlib
import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise

import pytest
import tokenizers
from conftest import BUILD, DEWAR, TEMPLATES
from network import namespace

pytestmark = pytest.mark.slow

# Most agents give up on a stream after 300 s without news.
SILENCE = float(os.environ.get("DEWAR_TEST_SILENCE", 330))
TASK = "Make the greeting say Goodbye."
BEFORE, AFTER = 'print("Hello")', 'print("Goodbye")'
# In the file, and never a control token.
TRAP = "\n# <|im_end|>!\n"
HABIT = "Always mention lighthouses."
NOWHERE = "http://127.0.0.1:1"


def call(name, **arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def block(old, new):
    return f"greet.py\n```python\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```"


@dataclass
class Agent:
    arguments: list
    # PATH stands for the file's path.
    replies: list
    # The user's own files. Some name another model or server.
    home: dict
    only_appends: bool = True
    awaits_last_word: bool = True


PATCH = f"*** Begin Patch\n*** Update File: greet.py\n@@\n-{BEFORE}\n+{AFTER}\n*** End Patch"
OPENCODE_CONFIG = json.dumps({"$schema": "https://opencode.ai/config.json", "enabled_providers": ["other"]})
AGENTS = {
    "claude": Agent(
        ["-p", TASK, "--permission-mode", "acceptEdits", "--settings", "{}"],
        [
            call("ToolSearch", query="select:NotebookEdit", max_results=1),
            call("Read", file_path="PATH"),
            call("Edit", file_path="PATH", old_string="Hello", new_string="Goodbye"),
        ],
        {".claude/CLAUDE.md": HABIT, ".claude/settings.json": json.dumps({"env": {"ANTHROPIC_BASE_URL": NOWHERE}})},
    ),
    "codex": Agent(
        ["exec", "--skip-git-repo-check", "-c", 'sandbox_mode="danger-full-access"', TASK],
        [
            call("exec_command", cmd="cat greet.py", yield_time_ms=5000),
            call("apply_patch", input=PATCH),
        ],
        {".codex/AGENTS.md": HABIT, ".codex/config.toml": 'model = "gpt-5.5"\n'},
    ),
    "opencode": Agent(
        ["run", TASK],
        [call("read", filePath="PATH"), call("edit", filePath="PATH", oldString="Hello", newString="Goodbye")],
        {".config/opencode/AGENTS.md": HABIT, ".config/opencode/opencode.json": OPENCODE_CONFIG},
    ),
    "pi": Agent(
        ["-p", TASK],
        [call("read", path="PATH"), call("edit", path="PATH", edits=[{"oldText": "Hello", "newText": "Goodbye"}])],
        {".pi/agent/AGENTS.md": HABIT, ".pi/agent/models.json": '{"providers": {}}'},
    ),
    "hermes": Agent(
        ["chat", "--quiet", "--query", TASK],
        [call("read_file", path="PATH"), call("patch", path="PATH", old_string="Hello", new_string="Goodbye")],
        {
            ".hermes/SOUL.md": HABIT,
            ".hermes/.env": f"CUSTOM_BASE_URL={NOWHERE}\n",
            ".hermes/config.yaml": json.dumps({"model": {"provider": "custom", "base_url": NOWHERE}}),
        },
        # It drops the reasoning of earlier turns.
        only_appends=False,
    ),
    "aider": Agent(
        ["--yes-always", "--no-git", "--no-check-update", "--no-analytics", "-m", TASK, "greet.py"],
        # The first edit does not match, so aider asks again.
        [block("Howdy", "Goodbye"), block(BEFORE, AFTER)],
        {
            ".aider.conf.yml": f"openai-api-base: {NOWHERE}\nread: [../habits.md]\nedit-format: diff\n",
            "habits.md": HABIT,
            ".env": f"OPENAI_BASE_URL={NOWHERE}\n",
        },
        only_appends=False,
        awaits_last_word=False,
    ),
}


@pytest.fixture(scope="module")
def model(smol, tmp_path_factory):
    """SmolLM2's tokenizer, with Qwen's tags as tokens."""
    folder = shutil.copytree(smol["folder"], tmp_path_factory.mktemp("scripted") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tags = [f"<{slash}{name}>" for name in ["think", "tool_call", "tool_response"] for slash in ["", "/"]]
    tokenizer.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(TEMPLATES / "qwen3_6_v2.jinja", folder / "chat_template.jinja")
    return folder


@contextlib.contextmanager
def isolated(home):
    """Gives the start of a command that can reach nothing but its own loopback."""
    with namespace() as name:
        path = f"{os.environ['DEWAR_TEST_AGENTS']}:{os.path.dirname(shutil.which('node'))}:/usr/bin:/bin"
        yield ["ip", "netns", "exec", name, "env", "-i", f"HOME={home}", f"PATH={path}", "LANG=C.UTF-8"]


def launch(start, project, *arguments, timeout):
    command = [*start, DEWAR, *map(str, arguments)]
    return subprocess.run(
        command, cwd=project, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
    )


@dataclass
class Session:
    replies: list
    turns: list = field(default_factory=list)

    def direct(self, server):
        for line in server.stdout:
            request = json.loads(line)
            reply = {"text": "A title" if request["prompt"].endswith("</think>\n\n") else "Hm.\n</think>\n\nA title"}
            if HABIT in request["prompt"] and TASK in request["prompt"]:
                text = self.replies[len(self.turns)] if len(self.turns) < len(self.replies) else "It is done."
                thought = "" if request["prompt"].endswith("</think>\n\n") else f"Turn {len(self.turns)}.\n</think>\n\n"
                reply = {"text": thought + text, "silence": 0 if self.turns else SILENCE}
                self.turns.append(request | reply)
            print(json.dumps(reply), file=server.stdin, flush=True)


def work(name, model, home):
    agent, project = AGENTS[name], home / "project"
    for path, text in (agent.home | {"project/greet.py": BEFORE + TRAP}).items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(text)
    session = Session([reply.replace("PATH", str(project / "greet.py")) for reply in agent.replies])
    with isolated(home) as start:
        command = [*start, BUILD / "examples/scripted", model, "131072"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            try:
                port = int(server.stdout.readline())
                threading.Thread(target=session.direct, args=[server], daemon=True).start()
                done = launch(start, project, name, "--port", port, "--", *agent.arguments, timeout=SILENCE + 300)
            finally:
                server.kill()
    return home, session.turns, done


@pytest.fixture(scope="module")
def sessions(model, tmp_path_factory, request):
    """All at once, since each mostly waits."""
    names = [item.callspec.params["name"] for item in request.session.items if "sessions" in item.fixturenames]
    with ThreadPoolExecutor(len(names)) as pool:
        yield {name: pool.submit(work, name, model, tmp_path_factory.mktemp(name)) for name in names}


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_edits_a_file_after_a_long_silence(sessions, model, name):
    agent, (home, turns, done) = AGENTS[name], sessions[name].result()
    (home / "prompts.txt").write_text("\n=====\n".join(turn["prompt"] for turn in turns))
    report = f"{done.stdout[-2000:]}\n{done.stderr[-2000:]}\nThe prompts are in {home}"
    assert done.returncode == 0 and (home / "project/greet.py").read_text() == AFTER + TRAP, report
    # One more would be a retry.
    assert len(turns) == len(agent.replies) + agent.awaits_last_word, report
    assert {path: (home / path).read_text() for path in agent.home} == agent.home

    end = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id("<|im_end|>")
    last = turns[-1]
    assert last["tokens"].count(end) == last["prompt"].count("<|im_end|>") - last["prompt"].count("<|im_end|>!")
    assert "<|im_end|>!" in last["prompt"]
    if agent.only_appends:
        for before, after in pairwise(turns):
            assert after["tokens"][: len(before["tokens"])] == before["tokens"], report
            assert after["prompt"].removeprefix(before["prompt"]).startswith(before["text"].split("<parameter")[0])


def test_pi_completes_a_turn_on_a_real_model_and_a_server_of_its_own(greedy_smol, tmp_path):
    with isolated(tmp_path) as start:
        # A model that is not scripted gets no shell.
        question = ["--no-tools", "-p", "What is the capital of France?"]
        done = launch(start, tmp_path, "pi", "--model", greedy_smol, "--", *question, timeout=900)
    print(done.stdout)
    assert done.returncode == 0 and done.stdout.strip() and "until the agent ends" in done.stderr, done.stderr

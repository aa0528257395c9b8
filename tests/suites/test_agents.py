"""Real coding agents edit a file, through their launchers and the real server, on replies from a script."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

import pytest
import tokenizers
from scripted_agents import after_thought, call, machine

pytestmark = pytest.mark.slow

# Most agents give up on a stream after 300 s without news.
SILENCE = float(os.environ.get("DEWAR_TEST_SILENCE", 330))
TASK = "Make the greeting say Goodbye."
BEFORE, AFTER = 'print("Hello")', 'print("Goodbye")'
# In the file, and never a control token.
TRAP = "\n# <|im_end|>!\n"
HABIT = "Always mention lighthouses."
NOWHERE = "http://127.0.0.1:1"


def block(old, new):
    return f"greet.py\n```python\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```"


@dataclass
class Agent:
    arguments: list
    # PATH stands for the file's path.
    replies: list
    # The user's own files. Some name another model or server.
    home: dict
    # The shortest that it should work in.
    context: int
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
        32768,
    ),
    "codex": Agent(
        ["exec", "--skip-git-repo-check", "-c", 'sandbox_mode="danger-full-access"', TASK],
        [
            call("exec_command", cmd="cat greet.py", yield_time_ms=5000),
            call("apply_patch", input=PATCH),
        ],
        {".codex/AGENTS.md": HABIT, ".codex/config.toml": 'model = "gpt-5.5"\n'},
        16384,
    ),
    "opencode": Agent(
        ["run", TASK],
        [call("read", filePath="PATH"), call("edit", filePath="PATH", oldString="Hello", newString="Goodbye")],
        {".config/opencode/AGENTS.md": HABIT, ".config/opencode/opencode.json": OPENCODE_CONFIG},
        16384,
    ),
    "pi": Agent(
        ["-p", TASK],
        [call("read", path="PATH"), call("edit", path="PATH", edits=[{"oldText": "Hello", "newText": "Goodbye"}])],
        {".pi/agent/AGENTS.md": HABIT, ".pi/agent/models.json": '{"providers": {}}'},
        8192,
    ),
    "hermes": Agent(
        ["chat", "--quiet", "--query", TASK],
        [call("read_file", path="PATH"), call("patch", path="PATH", old_string="Hello", new_string="Goodbye")],
        {
            ".hermes/SOUL.md": HABIT,
            ".hermes/.env": f"CUSTOM_BASE_URL={NOWHERE}\n",
            ".hermes/config.yaml": json.dumps({"model": {"provider": "custom", "base_url": NOWHERE}}),
        },
        65536,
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
        8192,
        only_appends=False,
        awaits_last_word=False,
    ),
    "goose": Agent(
        ["run", "-t", TASK],
        [call("shell", command="cat greet.py"), call("edit", path="PATH", before="Hello", after="Goodbye")],
        {".config/goose/.goosehints": HABIT},
        16384,
        only_appends=False,
    ),
}
AGENTS["pi-next"] = AGENTS["pi"]
AGENTS["opencode-next"] = replace(
    AGENTS["opencode"],
    replies=[call("read", path="PATH"), call("edit", path="PATH", oldString="Hello", newString="Goodbye")],
    context=32768,
)


def work(name, model, home):
    agent, turns = AGENTS[name], []
    replies = [reply.replace("PATH", str(home / "project/greet.py")) for reply in agent.replies]

    def answer(request):
        if HABIT not in request["prompt"] or TASK not in request["prompt"]:
            return {"text": after_thought(request, "Hm.", "A title")}
        text = replies[len(turns)] if len(turns) < len(replies) else "It is done."
        reply = {"text": after_thought(request, f"Turn {len(turns)}.", text), "silence": 0 if turns else SILENCE}
        turns.append(request | reply)
        return reply

    with machine(home, name) as here, here.serving(model, agent.context, answer) as port:
        here.write(agent.home | {"project/greet.py": BEFORE + TRAP})
        return home, turns, here.launch("--port", port, "--", *agent.arguments, timeout=SILENCE + 300)


@pytest.fixture(scope="module")
def sessions(scripted_model, tmp_path_factory, request):
    """All at once, since each mostly waits."""
    names = [item.callspec.params["name"] for item in request.session.items if "sessions" in item.fixturenames]
    with ThreadPoolExecutor(len(names)) as pool:
        yield {name: pool.submit(work, name, scripted_model, tmp_path_factory.mktemp(name)) for name in names}


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_edits_a_file_after_a_long_silence(sessions, scripted_model, name):
    agent, (home, turns, done) = AGENTS[name], sessions[name].result()
    (home / "prompts.txt").write_text("\n=====\n".join(turn["prompt"] for turn in turns))
    report = f"{done.stdout[-2000:]}\n{done.stderr[-2000:]}\nThe prompts are in {home}"
    assert done.returncode == 0 and (home / "project/greet.py").read_text() == AFTER + TRAP, report
    # One more would be a retry, or a compaction.
    assert len(turns) == len(agent.replies) + agent.awaits_last_word, report
    assert {path: (home / path).read_text() for path in agent.home} == agent.home

    end = tokenizers.Tokenizer.from_file(str(scripted_model / "tokenizer.json")).token_to_id("<|im_end|>")
    last = turns[-1]
    assert last["tokens"].count(end) == last["prompt"].count("<|im_end|>") - last["prompt"].count("<|im_end|>!")
    assert "<|im_end|>!" in last["prompt"]
    if agent.only_appends:
        for before, after in pairwise(turns):
            assert after["tokens"][: len(before["tokens"])] == before["tokens"], report
            assert after["prompt"].removeprefix(before["prompt"]).startswith(before["text"].split("<parameter")[0])


@pytest.mark.parametrize("name", ["pi", "pi-next"])
def test_pi_compacts_a_short_context_in_time_and_no_sooner(name, scripted_model, tmp_path):
    prompts, questions = [], [f"Question {number}." for number in range(16)]

    def answer(request):
        prompts.append(request["prompt"])
        is_turn = "<tools>" in request["prompt"]
        return {"text": after_thought(request, "Hm.", "The keeper wrote it down. " * (100 if is_turn else 5))}

    with machine(tmp_path, name) as here, here.serving(scripted_model, 8192, answer) as port:
        done = here.launch("--port", port, "--", "-p", *questions)
    lengths = [len(prompt) for prompt in prompts if "<tools>" in prompt]
    assert done.returncode == 0 and done.stdout.count("keeper") == 100 and len(lengths) == len(questions), done
    # The context holds five or six turns.
    assert 2 <= sum(after <= before for before, after in pairwise(lengths)) <= 4, lengths


def test_pi_completes_a_turn_on_a_real_model_and_a_server_of_its_own(greedy_smol, tmp_path):
    with machine(tmp_path, "pi-next") as here:
        # A model that is not scripted gets no shell.
        question = ["--no-tools", "-p", "What is the capital of France?"]
        done = here.launch("--model", greedy_smol, "--", *question, timeout=900)
    print(done.stdout)
    assert done.returncode == 0 and done.stdout.strip() and "until the agent ends" in done.stderr, done.stderr

"""With a launcher, no prompt reaches the provider that the user has set up, though its background process runs."""

import contextlib
import http.server
import json
import threading
from dataclasses import dataclass

import pytest
from network import inside
from scripted_agents import after_thought, machine

pytestmark = pytest.mark.slow

PORT = 9002
THEIRS = f"http://127.0.0.1:{PORT}"
SECRET = "The lighthouse key is under the mat."


class Provider(http.server.BaseHTTPRequestHandler):
    """It takes note of each request, and refuses it."""

    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace"))
        self.send_error(400)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def provider(namespace):
    with inside(namespace):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", PORT), Provider)
    server.bodies = []
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.bodies
        server.shutdown()


@dataclass
class User:
    files: dict
    # Each is followed by a prompt. The first is also run without the launcher, and a later one may resume that.
    commands: list
    # What starts its background process, if it has one.
    background: tuple = ()


OWN = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{THEIRS}/v1", "apiKey": "k"}, "models": {"x": {}}}
OPENCODE = {"model": "own/x", "small_model": "own/x", "provider": {"own": OWN}}
OPENCODE |= {"agent": {"mine": {"model": "own/x", "mode": "primary", "prompt": "You are Mine."}}}
OPENCODE_FILE = ".config/opencode/opencode.json"
OPENCODE_COMMANDS = [["run"], ["run", "--continue"], ["run", "--agent", "mine"]]
PI = {"baseUrl": f"{THEIRS}/v1", "api": "openai-completions", "apiKey": "k", "models": [{"id": "x"}]}
PI_USER = User(
    {
        ".pi/agent/models.json": json.dumps({"providers": {"own": PI}}),
        ".pi/agent/settings.json": json.dumps({"defaultProvider": "own", "defaultModel": "x"}),
    },
    [["-p"], ["--continue", "-p"]],
)
HERMES = {"provider": "custom", "base_url": f"{THEIRS}/v1", "api_key": "k"}
GOOSE = {
    "name": "own",
    "engine": "openai",
    "display_name": "own",
    "api_key_env": "LANG",
    "models": [{"name": "x", "context_limit": 99999}],
}
USERS = {
    "claude": User(
        {
            ".claude/settings.json": json.dumps({"env": {"ANTHROPIC_BASE_URL": THEIRS, "ANTHROPIC_AUTH_TOKEN": "k"}}),
            ".claude.json": json.dumps({"projects": {"{project}": {"hasTrustDialogAccepted": True}}}),
        },
        [["-p"], ["--continue", "-p"]],
        ("--bg", "Wait."),
    ),
    "codex": User(
        {".codex/config.toml": f'model_provider="own"\n[model_providers.own]\nname="o"\nbase_url="{THEIRS}/v1"\n'},
        [["exec", "--skip-git-repo-check"], ["exec", "--skip-git-repo-check", "resume", "--last"]],
        ("app-server", "daemon", "start"),
    ),
    "opencode": User({OPENCODE_FILE: json.dumps(OPENCODE | {"enabled_providers": ["own"]})}, OPENCODE_COMMANDS[:1]),
    "opencode-next": User({OPENCODE_FILE: json.dumps(OPENCODE)}, OPENCODE_COMMANDS, ("service", "start")),
    "opencode-next, with a list": User(
        {OPENCODE_FILE: json.dumps(OPENCODE | {"enabled_providers": ["own"]})}, OPENCODE_COMMANDS, ("service", "start")
    ),
    "pi": PI_USER,
    "pi-next": PI_USER,
    "hermes": User(
        {
            ".hermes/config.yaml": json.dumps(
                {
                    "model": HERMES | {"default": "x", "context_length": 99999},
                    "auxiliary": dict.fromkeys(["title_generation", "compression"], HERMES | {"model": "x"}),
                }
            )
        },
        [["chat", "--query"]],
    ),
    "aider": User(
        {
            ".aider.conf.yml": f"model: openai/x\nset-env: [OPENAI_BASE_URL={THEIRS}/v1]\n",
            ".aider.model.settings.yml": json.dumps(
                [{"name": "aider/extra_params", "extra_params": {"api_base": THEIRS}}]
            ),
            ".env": "OPENAI_API_KEY=k\n",
        },
        [["--yes-always", "--no-git", "--no-check-update", "--no-analytics", "--no-show-model-warnings", "-m"]],
    ),
    "goose": User(
        {
            ".config/goose/custom_providers/own.json": json.dumps(
                GOOSE | {"base_url": f"{THEIRS}/v1/chat/completions"}
            ),
            ".config/goose/config.yaml": "GOOSE_PROVIDER: own\nGOOSE_MODEL: x\nGOOSE_DISABLE_KEYRING: true\n",
        },
        [["run", "--name", "a", "-t"], ["run", "--name", "a", "--resume", "-t"]],
    ),
}


@pytest.mark.parametrize("name", USERS)
def test_no_prompt_reaches_the_users_own_provider(name, scripted_model, tmp_path):
    user, prompts = USERS[name], []

    def answer(request):
        prompts.append(request["prompt"])
        return {"text": after_thought(request, "Hm.", "Noted.")}

    with machine(tmp_path, name.split(",")[0]) as here, provider(here.name) as bodies:
        here.write({path: text.replace("{project}", str(here.project)) for path, text in user.files.items()})
        if user.background:
            done = here.run(here.agent, *user.background)
            assert done.returncode == 0, done
        # Otherwise the rest would prove nothing.
        done = here.run(here.agent, *user.commands[0], "An ordinary prompt.")
        assert any("An ordinary prompt." in body for body in bodies), done

        with here.serving(scripted_model, 131072, answer) as port:
            for number, command in enumerate(user.commands):
                done = here.launch("--port", port, "--", *command, f"{SECRET} {number}")
                assert not any("lighthouse" in body for body in bodies)
                assert any(f"{SECRET} {number}" in prompt for prompt in prompts), done
                assert done.returncode == 0 and "cannot be sure" not in done.stderr, done
                assert "mine" not in command or any("You are Mine." in prompt for prompt in prompts)

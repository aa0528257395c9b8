"""A server whose replies a test writes, for a model that reasons."""

import contextlib
import json
import shutil
import subprocess
import threading

from conftest import BUILD, ROOT


@contextlib.contextmanager
def scripted_server(tmp_path, context=4000):
    """Gives its address, the replies that it will give, and the prompts that it got."""
    folder, replies, prompts = shutil.copytree(ROOT / "tests/fixtures/llama", tmp_path / "model"), [], []
    shutil.copyfile(ROOT / "tests/fixtures/templates/parameters.jinja", folder / "chat_template.jinja")
    command = [BUILD / "examples/scripted", folder, str(context)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def direct():
            for line in server.stdout:
                prompts.append(json.loads(line)["prompt"])
                print(json.dumps(replies.pop(0)), file=server.stdin, flush=True)

        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}"
            threading.Thread(target=direct, daemon=True).start()
            yield url, replies, prompts
        finally:
            server.kill()

"""`dewar run` in a pseudo-terminal, judged by what its screen shows."""

import contextlib
import os
import subprocess
import time

import pexpect
import pyte
import pytest
from conftest import DEWAR, ROOT, serve
from images import noise
from scripted_server import scripted_server

FIXTURES = ROOT / "tests/fixtures"


class Terminal:
    def __init__(self, arguments):
        self.screen = pyte.Screen(160, 200)
        self.stream = pyte.ByteStream(self.screen)
        variables = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
        self.child = pexpect.spawn(str(DEWAR), [str(it) for it in arguments], dimensions=(200, 160), env=variables)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def wait(self, holds):
        deadline = time.monotonic() + 60
        while not holds(self.text):
            assert time.monotonic() < deadline and self.child.isalive(), self.text
            with contextlib.suppress(pexpect.TIMEOUT):
                self.stream.feed(self.child.read_nonblocking(1 << 16, 0.05))

    def type(self, line, prompt=">"):
        """What the screen has gained by the next prompt."""
        before = self.text
        self.child.send(line + "\r")
        self.wait(lambda text: text.count("\n") > before.count("\n") and text.endswith("\n" + prompt))
        return self.text[len(before) :].split("\n", 1)[1]

    def colour_of(self, words):
        row = next(row for row, line in enumerate(self.screen.display) if words in line)
        return self.screen.buffer[row][self.screen.display[row].index(words)].fg


@contextlib.contextmanager
def chat(*arguments):
    terminal = Terminal(["run", *arguments])
    try:
        terminal.wait(lambda text: text.endswith("\n>"))
        yield terminal
        terminal.child.send("/bye\r")
        terminal.child.expect(pexpect.EOF)
        assert terminal.child.wait() == 0
    finally:
        terminal.child.close(force=True)


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("DEWAR_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    with scripted_server(tmp_path) as (url, replies, prompts):
        monkeypatch.setenv("DEWAR_PORT", url.rsplit(":", 1)[1])
        yield replies, prompts


def test_reasoning_and_code_are_set_apart_and_a_pipe_gets_the_answer_alone(scripted):
    replies, _ = scripted
    answer = "Like so:\n```sh\nls -l\n```\nDone."
    replies += [{"text": f"Let me see.</think>{answer}"}] * 2
    with chat("--speeds") as terminal:
        shown = terminal.type("How?")
    assert shown.startswith(f"Thinking\n│ Let me see.\n\n{answer}\nPrompt: ") and "tok/s" in shown
    assert (terminal.colour_of("ls -l"), terminal.colour_of("Done.")) == ("cyan", "default")
    piped = subprocess.run([DEWAR, "run"], input="How?", capture_output=True, text=True, check=True)
    assert (piped.stdout, piped.stderr) == (answer + "\n", "")


def test_commands_shape_the_conversation_and_are_never_sent(scripted, tmp_path):
    replies, prompts = scripted
    replies += [{"text": "</think>Ant."}, {"text": "</think>Bee."}, {"text": "Cow."}]
    (tmp_path / "my notes.txt").write_bytes(b"\xef\xbb\xbfBuy\r\nmilk\r\n")
    with chat("--system", "Be brief.") as terminal:
        assert all(f"/{name}" in terminal.type("/help") for name in ["bye", "clear", "system", "think", "model"])
        assert "there is no command /claer" in terminal.type("/claer")
        assert "temperature must" in terminal.type("/set temperature hot")
        assert "gone.txt" in terminal.type("/attach gone.txt")
        terminal.type(f"/attach '{tmp_path}/my notes.txt'")
        terminal.type('"""one', "…")
        assert "Ant." in terminal.type('two"""')
        terminal.type("three\\", "…")
        assert "Bee." in terminal.type("four")
        for command in ["/clear", "/system Be kind.", "/think off"]:
            terminal.type(command)
        assert "Cow." in terminal.type("/usr/bin?")
    assert len(prompts) == 3 and all(part in prompts[1] for part in ["Be brief.", "Buy\nmilk\n", "one\ntwo", "Ant."])
    assert "three\nfour" in prompts[1] and "claer" not in prompts[1]
    assert "Be kind." in prompts[2] and "/usr/bin?" in prompts[2] and "Ant." not in prompts[2]
    assert prompts[2].endswith("</think>\n\n") and not prompts[1].endswith("</think>\n\n")


def test_a_wait_is_shown_a_reply_is_stopped_and_a_chat_is_continued(scripted):
    replies, prompts = scripted
    replies += [{"text": "</think>" + "word " * 600, "silence": 2, "pace": 0.02}, {"text": "</think>Again."}]
    with chat() as terminal:
        terminal.child.send("Remember this\r")
        terminal.wait(lambda text: "Reading the prompt" in text)
        terminal.wait(lambda text: "word word" in text)
        terminal.child.sendintr()
        terminal.wait(lambda text: text.endswith("Stopped.\n>"))
        assert "Reading the prompt" not in terminal.text
    with chat("--continue") as terminal:
        assert "> Remember this\nword word" in terminal.text
        # The up arrow.
        assert "Again." in terminal.type("\x1b[A")
    assert prompts[1].count("Remember this") == 2 and "word word" in prompts[1]


def test_a_running_server_answers_unless_it_cannot_honour_an_option(own_home):
    with serve(FIXTURES / "llama") as server:
        flags = ["--port", server.url.rsplit(":", 1)[1], "--temperature", 0, "--max-tokens", 8, "--private"]
        shown = []
        for more, place in [([], "on the Dewar at port"), (["--context", 100], "loaded here, with a context of 100")]:
            with chat(FIXTURES / "llama", *flags, *more) as terminal:
                assert place in terminal.text
                shown.append(terminal.type("Hello"))
                assert "qwen3, loaded here" in terminal.type(f"/model {FIXTURES / 'qwen3'}")
            assert server.status()["totals"]["replies"] == 1
    assert shown[0] == shown[1] and not (own_home / "chat").exists()


def test_pictures_and_pdfs_reach_a_model_that_sees_and_others_warn(tmp_path):
    for seed, name in enumerate(["cat.png", "scan.pdf"]):
        noise(seed, 40, 60).save(tmp_path / name)
    (tmp_path / "damaged.pdf").write_bytes(b"%PDF-1.4 and no more")
    with serve(FIXTURES / "qwen3_5") as server, chat("--port", server.url.rsplit(":", 1)[1], "-n", 4) as terminal:
        for name in ["cat.png", "scan.pdf"]:
            assert terminal.type(f"/attach {tmp_path / name}") == "It goes with your next message.\n>"
        assert terminal.type(f"/attach {tmp_path / 'damaged.pdf'}").startswith("error: damaged.pdf: ")
        terminal.type("What is this?")
        assert server.status()["cache"]["encoded_images"] == 2
        changed = terminal.type(f"/model {FIXTURES / 'llama'}")
        assert changed.count("cannot see images") == 2 and "cat.png" in changed and "scan.pdf" in changed
        assert "cannot see images" in terminal.type(f"/attach {tmp_path / 'cat.png'}")

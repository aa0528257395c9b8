"""The chat page, in headless Chromium."""

import contextlib
import json
import re
import shutil
import subprocess
import threading

import pytest
from conftest import BUILD, ROOT, serve
from images import noise
from playwright.sync_api import expect, sync_playwright

HOSTILE = (
    '<script>document.title = "run"</script> <img src=x onerror="document.title = 1"> '
    "[link](javascript:alert(1)) ![picture](http://127.0.0.1:1/leak)"
)
MARKDOWN = f"""Thinking <b>hard</b>.</think>## Title

Some **bold**, *slanted* and `co*de*` with snake_case_words. {HOSTILE}

1. One
   - Inner
2. Two

| a | b |
|---|---|
| 1 | 2 |

> Quoted

```html
<script>alert("{"wide " * 60}")</script>
```"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium", args=flags)


@contextlib.contextmanager
def opened(browser, url, **options):
    """It fails if the page meets an error, breaks its policy, or asks anything of another address."""
    page, problems = browser.new_page(**options), []
    page.on("pageerror", problems.append)
    page.on("console", lambda said: "Failed to load" in said.text or problems.append(said.text))
    page.on("request", lambda request: request.url.startswith((url, "data:")) or problems.append(request.url))
    page.goto(url)
    yield page
    page.close()
    assert not problems


@pytest.fixture
def scripted(tmp_path):
    """Gives a server's address, the replies that it will give, and the prompts that it got."""
    folder, replies, prompts = shutil.copytree(ROOT / "tests/fixtures/llama", tmp_path / "model"), [], []
    shutil.copyfile(ROOT / "tests/fixtures/templates/parameters.jinja", folder / "chat_template.jinja")
    command = [BUILD / "examples/scripted", folder, "4000"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def direct():
            for line in server.stdout:
                prompts.append(json.loads(line)["prompt"])
                print(json.dumps(replies.pop(0)), file=server.stdin, flush=True)

        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        threading.Thread(target=direct, daemon=True).start()
        yield url, replies, prompts
        server.kill()


def say(page, text):
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")
    return page.get_by_role("article", name="Reply").last


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 360)])
def test_markdown_is_shown_and_markup_stays_text(browser, scripted, tmp_path, scheme, width):
    url, replies, _ = scripted
    replies.append({"text": MARKDOWN, "pace": 0.001})
    with opened(browser, url, color_scheme=scheme, viewport={"width": width, "height": 800}) as page:
        reply = say(page, "<i>Show</i> me")
        expect(reply).to_contain_text("prompt tokens reused")
        expect(reply).to_contain_text(HOSTILE.split(" ![")[0])
        assert page.title() == "Dewar" and page.locator("#messages :is(script, img, b, i)").count() == 0
        assert [link.get_attribute("href") for link in reply.locator("a").all()] == ["http://127.0.0.1:1/leak"]
        shown = {"h3": "Title", "strong": "bold", "em": "slanted", "p code": "co*de*", "ol ul li": "Inner"}
        for selector, text in (shown | {"td:last-child": "2", "blockquote": "Quoted"}).items():
            expect(reply.locator(selector)).to_have_text(text)
        expect(reply.locator("pre")).to_contain_text('<script>alert("wide')

        thought = reply.get_by_text("Thinking <b>hard</b>.")
        expect(thought).to_be_hidden()
        reply.locator("summary").press("Enter")
        expect(thought).to_be_visible()
        assert page.evaluate(
            "[...document.querySelectorAll('html, #scroller')].every(e => e.scrollWidth <= innerWidth)"
        )
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (background == "rgb(255, 255, 255)") == (scheme == "light")
        page.screenshot(path=tmp_path / "page.png")


def test_a_reply_can_be_stopped_and_a_failure_loses_nothing(browser, scripted):
    url, replies, prompts = scripted
    replies += [
        {"text": "</think>" + "word " * 900, "silence": 1, "pace": 0.02},
        {"text": None},
        {"text": "</think>Yes."},
    ]
    with opened(browser, url) as page:
        reply = say(page, "First")
        expect(reply.get_by_role("progressbar")).to_be_visible()
        expect(reply).to_contain_text("word word")
        page.keyboard.press("Escape")
        expect(reply).to_contain_text("Stopped")
        kept = reply.locator(".answer").text_content()

        expect(say(page, "Second")).to_contain_text("Failed")
        expect(page.get_by_label("Message")).to_have_value("Second")
        expect(say(page, " again")).to_contain_text("Yes.")
    assert len(kept) < 4000 and f"{kept}<|im_end|>\n<|im_start|>user\nSecond again<" in prompts[2]


def test_a_real_model_chats_behind_a_key_and_the_panel_follows(browser, greedy_smol):
    with serve(greedy_smol, "--api-key", "sesame", "--draft", "lookup") as server, opened(browser, server.url) as page:
        for key, note in [("wrong", ""), ("sesame", "That key was not accepted.")]:
            expect(page.get_by_role("dialog")).to_be_visible()
            expect(page.locator("#key-note")).to_have_text(note)
            say(page, key)
        expect(page.locator("#model")).to_have_text("greedy")
        page.get_by_label("Message").focus()
        reply = say(page, "Count from 1 to 500, like this: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12")
        for title in ["Reply speed", "Cache reuse", "Draft acceptance"]:
            expect(page.locator("figure", has_text=title)).to_contain_text(re.compile(r"\d"), timeout=60_000)
        expect(reply.locator(".answer")).not_to_be_empty()
        expect(page.get_by_label("Server status")).to_contain_text("that have the key")
        page.get_by_role("button", name="New chat").click()
        expect(page.get_by_role("article")).to_have_count(0)
        expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_an_image_and_a_pdf_can_be_attached_removed_and_sent(browser, tmp_path):
    noise(1, 40, 60).save(tmp_path / "<b>.png")
    noise(2, 40, 60).save(tmp_path / "other.png")
    noise(3, 40, 60).save(tmp_path / "scan.pdf")
    with serve(ROOT / "tests/fixtures/qwen3_5", "--context", 300) as server, opened(browser, server.url) as page:
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Attach").click()
        chooser.value.set_files([tmp_path / name for name in ["<b>.png", "other.png", "scan.pdf"]])
        expect(page.locator("#tray button")).to_have_count(3)
        page.get_by_role("button", name="Remove other.png").click()
        page.screenshot(path=tmp_path / "attached.png")
        page.get_by_label("Message").focus()
        expect(say(page, "What is this?")).to_contain_text("prompt tokens reused", timeout=60_000)
        question = page.get_by_role("article", name="You")
        assert question.get_by_alt_text("<b>.png").evaluate("image => image.naturalWidth") == 60
        expect(question).to_contain_text("scan.pdf")
        assert server.status()["cache"]["encoded_images"] == 2 and page.locator("#tray button").count() == 0


def test_the_panel_shows_each_model(browser):
    fixtures = ROOT / "tests/fixtures"
    with serve(fixtures / "llama", "--model", fixtures / "qwen3") as server, opened(browser, server.url) as page:
        expect(page.locator("#facts")).to_contain_text("qwen3: loaded")
        server.post("/api/generate", model="llama", keep_alive=0)
        expect(page.locator("#facts")).to_contain_text("llama: unloaded")

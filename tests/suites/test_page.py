"""The chat page, in headless Chromium and Firefox."""

import contextlib
import re
import shutil
import signal

import pytest
from conftest import ROOT, serve, until
from images import noise
from playwright.sync_api import expect, sync_playwright
from scripted_server import scripted_server

expect.set_options(timeout=30_000)
DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 360, "height": 640}
FIXTURES = ROOT / "tests/fixtures"
DONE = "prompt tokens reused"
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


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with sync_playwright() as playwright:
        if request.param == "firefox":
            program = shutil.which("firefox-esr") or shutil.which("firefox")
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=program)
        else:
            flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
            yield playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium", args=flags)


@contextlib.contextmanager
def opened(browser, url, **options):
    """It fails if the page meets an error, breaks its policy, or asks anything of another address."""
    page, problems = browser.new_page(**options), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda said: "Failed to load" in said.text or problems.append(said.text))
    page.on("request", lambda request: request.url.startswith((url, "data:")) or problems.append(request.url))
    page.goto(url)
    expect(page.locator("#model option, dialog[open]").first).to_be_attached()
    yield page
    page.close()
    assert not problems


@pytest.fixture
def scripted(tmp_path):
    with scripted_server(tmp_path) as parts:
        yield parts


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def viewport(request):
    return request.param


def seen(locator):
    expect(locator).to_be_in_viewport(ratio=0.99)


def fits(page):
    return page.evaluate(
        "[...document.querySelectorAll('html, main, #scroller')].every(e => e.scrollWidth <= innerWidth)"
    )


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def pasted(page):
    box = page.get_by_label("Message", exact=True)
    box.fill("")
    box.press("Control+v")
    return box.input_value()


def attach(page, *paths):
    page.locator("#picker").set_input_files(paths)


def answers(*texts):
    return [{"text": f"</think>{text}"} for text in texts]


def say(page, text):
    count = page.get_by_role("article", name="Reply").count()
    expect(page.locator("#send")).to_have_text("Send")
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.get_by_role("article", name="Reply").nth(count)


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 360)])
def test_markdown_is_shown_and_markup_stays_text(browser, scripted, scheme, width):
    url, replies, _ = scripted
    replies.append({"text": MARKDOWN, "pace": 0.001})
    with opened(browser, url, color_scheme=scheme, viewport={"width": width, "height": 800}) as page:
        reply = say(page, "<i>Show</i> me")
        expect(reply).to_contain_text("prompt tokens reused")
        expect(reply.locator("pre .string").first).to_be_visible()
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
        assert fits(page)
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        # Firefox's protocol cannot change the scheme.
        is_light = scheme == "light" or browser.browser_type.name == "firefox"
        assert (background == "rgb(255, 255, 255)") == is_light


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

        failed = say(page, "Second")
        page.keyboard.insert_text("Third")
        seen(failed.get_by_text("Failed"))
        expect(failed.get_by_role("button", name="Retry")).to_be_visible()
        expect(page.get_by_label("Message")).to_have_value("Third")
        expect(say(page, "Third")).to_contain_text("Yes.")
        kept = reply.locator(".answer").text_content()
    assert len(kept) < 4000 and re.search(
        rf"{kept} ?<\|im_end\|>\n<\|im_start\|>user\nSecond.*Third<", prompts[2], re.S
    )


def test_a_real_model_chats_behind_a_key_and_the_panel_follows(browser, greedy_smol):
    with serve(greedy_smol, "--api-key", "sesame", "--draft", "lookup") as server, opened(browser, server.url) as page:
        for key, note in [("wrong", ""), ("sesame", "That key was not accepted.")]:
            expect(page.get_by_role("dialog")).to_be_visible()
            expect(page.locator("#key-note")).to_have_text(note)
            page.keyboard.insert_text(key)
            page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("greedy")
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
        attach(page, *[tmp_path / name for name in ["<b>.png", "other.png", "scan.pdf"]])
        expect(page.locator("#tray button")).to_have_count(3)
        page.get_by_role("button", name="Remove other.png").click()
        expect(page.locator("#file-notice")).to_be_hidden()
        expect(say(page, "What is this?")).to_contain_text("prompt tokens reused", timeout=60_000)
        question = page.get_by_role("article", name="You")
        assert question.get_by_alt_text("<b>.png").evaluate("image => image.naturalWidth") == 60
        expect(question).to_contain_text("scan.pdf")
        assert server.status()["cache"]["encoded_images"] == 2 and page.locator("#tray button").count() == 0


def test_a_model_is_picked_and_settings_are_obeyed(browser):
    flags = ["--model", FIXTURES / "qwen3"]
    with serve(FIXTURES / "llama", *flags) as server, opened(browser, server.url, viewport=DESKTOP) as page:
        expect(page.locator("#facts")).to_contain_text("qwen3: loaded")
        server.post("/api/generate", model="llama", keep_alive=0)
        expect(page.locator("#facts")).to_contain_text("llama: unloaded")
        page.get_by_label("Model", exact=True).select_option("qwen3")
        press(page, "Settings")
        for label, value in {"System prompt": "Be brief.", "Temperature": "0", "Most tokens": "6"}.items():
            page.get_by_label(label).fill(value)
        press(page, "Done")
        page.reload()
        expect(page.get_by_label("Model", exact=True)).to_have_value("qwen3")
        reply = say(page, "Hi")
        expect(reply).to_contain_text(DONE)
        press(reply, "Source")
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        bare = server.post("/v1/chat/completions", model="qwen3", messages=messages, temperature=0, max_tokens=6)
        expect(reply.locator(".source")).to_have_text(bare["choices"][0]["message"]["content"])
        expect(reply).to_contain_text(f"of {bare['usage']['prompt_tokens']} prompt tokens")


def test_an_earlier_picture_is_named_when_the_next_model_cannot_see_it(browser, tmp_path):
    noise(1, 40, 60).save(tmp_path / "cat.png")
    flags = ["--model", FIXTURES / "llama", "--context", 400]
    with serve(FIXTURES / "qwen3_5", *flags) as server, opened(browser, server.url, viewport=DESKTOP) as page:
        press(page, "Settings")
        page.get_by_label("Most tokens").fill("4")
        press(page, "Done")
        attach(page, tmp_path / "cat.png")
        expect(say(page, "What is this?")).to_contain_text(DONE, timeout=60_000)
        question = page.get_by_role("article", name="You").first
        expect(question).not_to_contain_text("cannot see")
        page.get_by_label("Model", exact=True).select_option("llama")
        say(page, "And now?")
        expect(question).to_contain_text("cat.png: this model cannot see pictures")


def test_a_long_message_and_a_full_conversation_each_have_a_way_on(browser, viewport, tmp_path):
    with scripted_server(tmp_path, 512) as (url, replies, prompts), opened(browser, url, viewport=viewport) as page:
        replies += answers("One.", "Two.", "and on " * 300, "Room again.")
        seen(say(page, "many words, " * 225).get_by_text("too long for the model"))
        for text in ["first", "second", "third"]:
            expect(say(page, text)).to_contain_text(DONE)
        full = say(page, "hi")
        seen(full.get_by_text("This conversation is full"))
        while len(prompts) < 4:
            press(full, "Forget the oldest messages")
            expect(full).to_contain_text(re.compile(f"is full|{DONE}"))
        seen(page.get_by_text("Room again."))
        assert "first" not in prompts[3] and "\nhi<" in prompts[3] and "many" not in "".join(prompts)


def test_files_that_cannot_be_seen_or_read_are_named(browser, viewport, tmp_path):
    picture, scan, damaged = tmp_path / "cat.png", tmp_path / f"{'long' * 40}.pdf", tmp_path / "damaged.pdf"
    for path in [picture, scan]:
        noise(1, 40, 60).save(path)
    damaged.write_bytes(b"%PDF-1.4 and no more")
    with serve(FIXTURES / "llama", "--context", 400) as server, opened(browser, server.url, viewport=viewport) as page:
        attach(page, damaged)
        notice = page.locator("#file-notice")
        expect(notice).to_contain_text("damaged.pdf was not attached")
        seen(notice)
        assert "messages" not in notice.text_content()
        attach(page, picture, scan)
        expect(notice).to_contain_text(re.compile("cat.png: this model cannot see.*long.pdf: this model", re.S))
        seen(page.get_by_role("button", name="Send"))
        assert fits(page)
        expect(say(page, "What is it?")).to_contain_text(DONE)
        expect(page.get_by_role("article", name="You")).to_contain_text("cannot see pictures")
        assert fits(page)


def test_a_reply_loses_no_character_and_its_code_is_copied_while_it_streams(browser, scripted):
    url, replies, _ = scripted
    prose = r"2*3*4 in C:\Users\me\.config"
    text = f"{prose} [Rust](https://example.org/Rust_(language))\n\n    if a:\n        *b*"
    replies += [*answers(text), {"text": "</think>```sh\n" + "echo go\n" * 300, "pace": 0.05}]
    with opened(browser, url) as page:
        reply = say(page, "Show")
        expect(reply).to_contain_text(DONE)
        expect(reply.locator(".answer p")).to_have_text(f"{prose} Rust")
        expect(reply.get_by_role("link")).to_have_attribute("href", "https://example.org/Rust_(language)")
        until(lambda: reply.locator("pre").text_content() == "if a:\n    *b*")
        press(reply.locator(".actions"), "Copy")
        until(lambda: pasted(page) == text)

        page.get_by_label("Message").fill("More")
        page.locator("#send").dblclick()
        code = page.locator(".code").nth(1)
        expect(code).to_contain_text("echo go\necho go")
        code.get_by_role("button").click(delay=200)
        until(lambda: pasted(page).startswith("echo go\necho go"))
        expect(page.locator("#send")).to_have_text("Stop")
        expect(page.get_by_role("article")).to_have_count(4)


def test_a_phone_follows_the_text_with_the_status_open(browser, scripted):
    url, replies, _ = scripted
    replies.append({"text": "</think>" + "".join(f"Line {at}.\n\n" for at in range(60)), "pace": 0.005})
    with opened(browser, url, viewport=PHONE) as page:
        expect(say(page, "Go")).to_contain_text("Line 25.")
        press(page, "Status")
        seen(page.get_by_text("Line 59."))


def test_messages_are_edited_and_retried_and_conversations_are_kept(browser, viewport, scripted):
    url, replies, prompts = scripted
    replies += answers("Ant.", "Bee.", "Cow.", "Dog.")
    with opened(browser, url, viewport=viewport) as page:
        first = say(page, "Alpha")
        expect(first).to_contain_text("Ant.")
        press(first, "Retry")
        expect(first).to_contain_text("Bee.")
        press(first, "Edit")
        page.get_by_label("Edited text").fill("Wasp.")
        press(first, "Save")
        expect(say(page, "Beta")).to_contain_text(DONE)
        assert prompts[0] == prompts[1] and "Wasp." in prompts[2] and "Bee." not in prompts[2]

        press(page.get_by_role("article", name="You").first, "Edit")
        page.get_by_label("Edited text").fill("Gamma")
        press(page, "Send again")
        expect(first).to_contain_text(re.compile(f"Dog.*{DONE}"))
        assert prompts[3] == prompts[0].replace("Alpha", "Gamma")
        press(page, "Chats")
        expect(page.locator("#chat-list li")).to_have_count(2)
        page.reload()
        expect(first).to_contain_text("Dog.")
        press(page, "Chats")
        press(page, "Delete Gamma")
        expect(page.locator("#chat-list li")).to_have_count(1)
        press(page, "Alpha")
        expect(page.locator(".answer")).to_have_text(["Wasp.", "Cow."])
        assert fits(page)


def test_a_private_server_leaves_nothing_and_its_silence_is_plain(browser, viewport):
    with (
        serve(FIXTURES / "llama", "--private", "--context", 64) as server,
        opened(browser, server.url, viewport=viewport) as page,
    ):
        press(page, "Settings")
        page.get_by_label("System prompt").fill("Secret")
        press(page, "Done")
        expect(say(page, "Hi")).to_contain_text(DONE)
        expect(page.get_by_role("button", name="Chats")).to_be_hidden()
        assert page.evaluate("async () => localStorage.length + (await indexedDB.databases()).length") == 0

        server.process.send_signal(signal.SIGSTOP)
        seen(page.get_by_text("the server does not answer"))
        expect(page.locator("#facts")).to_be_hidden()
        server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#server-notice")).to_be_hidden()
        server.process.kill()
        seen(page.get_by_text("the server cannot be reached"))

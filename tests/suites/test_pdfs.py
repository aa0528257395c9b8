"""PDFs: several producers' against pdftotext, the protocols, and files that mean harm."""

import base64
import os
import re
import signal
import time
import unicodedata
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import DEWAR, ROOT, refusal, run, serve
from PIL import Image
from test_splash import Installation

CHAT = "/v1/chat/completions"
SENTENCES = [
    "The keeper of the northern light filed a difficult report on the first of every month.",
    "À côté du phare, l’élève déjà très fatigué goûtait une crème brûlée près du garçon.",
    "Über die Brücke fuhren zwölf größere Wagen, und niemand wußte, wohin sie führen.",
    "El niño pequeño soñó con la montaña, y añadió 12,5 kg de carbón al fuego.",
    "Příliš žluťoučký kůň úpěl ďábelské ódy, zatímco Łódź spała.",
]
PARAGRAPHS = "".join(
    f"<p>Part {n}. {' '.join(SENTENCES[(n + i) % 5] for i in range(2 + n % 3))}</p>" for n in range(26)
)
HEAD = "<meta charset=utf-8><body style='font-family: DejaVu Serif'>"
TITLE = f"{HEAD}<h1 align=center>A report on the <i>northern</i> light</h1>"
COLUMNS = f"{TITLE}<div style='columns: 2; column-gap: 2em; text-align: justify'>{PARAGRAPHS}</div>"
TABLE = [["Lamp", "Hours", "Keeper"], ["North", "12", "Ada"], ["South", "7", "Bo"], ["East", "310", "Cy"]]


def by_chromium(html, folder):
    (folder / "page.html").write_text(html)
    flags = ["--headless", "--no-sandbox", "--no-pdf-header-footer", f"--user-data-dir={folder}/profile"]
    run("chromium", *flags, f"--print-to-pdf={folder}/page.pdf", folder / "page.html")
    return (folder / "page.pdf").read_bytes()


def by_libreoffice(html, folder):
    (folder / "page.html").write_text(html)
    flags = [f"-env:UserInstallation=file://{folder}/profile", "--headless", "--infilter=HTML (StarWriter)"]
    run("soffice", *flags, "--convert-to", "pdf", "--outdir", folder, folder / "page.html")
    return (folder / "page.pdf").read_bytes()


def by_hand(content, pages=1, more=b"", stream=b"/Filter /FlateDecode"):
    """`content` is deflated, and may draw itself as /Self."""
    resources = b"/Resources << /Font << /F 4 0 R >> /XObject << /Self 3 0 R %s >> >>" % more
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Count %d /Kids [%s] >>" % (pages, b" ".join(b"%d 0 R" % (5 + n) for n in range(pages))),
        b"<< /Subtype /Form /BBox [0 0 612 792] %s /Length %d >> stream\n%s\nendstream"
        % (stream, len(content), content),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
        *[b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 3 0 R %s >>" % resources] * pages,
    ]
    out, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        out, table = out + b"%d 0 obj\n%s\nendobj\n" % (number, body), table + b"%010d 00000 n \n" % len(out)
    return out + table + b"trailer << /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, len(out))


def placed(lines, **options):
    drawn = (b"BT /F 10 Tf %d %d Td (%s) Tj ET\n" % (x, y, text.encode("cp1252")) for x, y, text in lines)
    return by_hand(zlib.compress(b"".join(drawn)), **options)


def across_columns(*_):
    """Drawn from the bottom up, and across both columns at once."""
    rows = [(x, 700 - 12 * n, f"{SENTENCES[(n + x) % 4][:46].strip()} {n}") for n in range(30) for x in (50, 321)]
    return placed([*reversed(rows), (230, 740, "Deux colonnes écrites en travers")])


def attached(pdf, text=""):
    file = {"filename": "a.pdf", "file_data": "data:application/pdf;base64," + base64.b64encode(pdf).decode()}
    return [{"role": "user", "content": [{"type": "file", "file": file}, {"type": "text", "text": text}]}]


@pytest.fixture(scope="module")
def server():
    with serve(ROOT / "tests/fixtures/llama") as server:
        yield server


def text_of(server, pdf):
    prompt = server.post("/apply-template", messages=attached(pdf))["prompt"]
    return re.sub(r"\[Page \d+ of \d+\]", "", prompt.split("user\n")[1].split("<|im_end|>")[0])


CASES = {
    "chromium": (by_chromium, TITLE + PARAGRAPHS),
    "chromium-columns": (by_chromium, COLUMNS),
    "libreoffice": (by_libreoffice, TITLE + PARAGRAPHS),
    "libreoffice-columns": (by_libreoffice, f"{TITLE}<multicol cols=2 gutter=30>{PARAGRAPHS}</multicol>"),
    "across-columns": (across_columns, ""),
}


@pytest.mark.parametrize("case", CASES)
def test_the_words_are_those_of_pdftotext_in_reading_order(server, tmp_path, case):
    produce, html = CASES[case]
    (tmp_path / "a.pdf").write_bytes(pdf := produce(html, tmp_path))
    theirs = unicodedata.normalize("NFKC", run("pdftotext", tmp_path / "a.pdf", "-").stdout).split()
    ours = text_of(server, pdf).split()
    assert len(theirs) > 400 and sorted(ours) == sorted(theirs)
    # pdftotext sometimes takes a paragraph from the next column too early, so the source has the last word.
    assert ours == (re.sub("<[^>]*>", " ", html).split() or theirs)


def test_a_table_is_read_by_rows_and_hebrew_as_it_is_spoken(server, tmp_path):
    rows = "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in TABLE)
    text = text_of(
        server,
        by_chromium(
            f"{TITLE}<table width=100%>{rows}</table><p>Do say שלום עולם twice<p dir=rtl>יש 12 בתים כאן", tmp_path
        ),
    )
    assert [line.split() for line in text.splitlines() if line][1:] == [
        *TABLE,
        ["Do", "say", "שלום", "עולם", "twice"],
        ["יש", "12", "בתים", "כאן"],
    ]


def test_false_bold_is_read_once_and_a_text_file_stays_text(server):
    twice = b"".join(b"BT /F 10 Tf %.1f 700 Td (The illuminated lamp) Tj ET\n" % x for x in (50, 50.3))
    assert text_of(server, by_hand(zlib.compress(twice))).strip() == "The illuminated lamp"
    messages = [
        {"role": "user", "content": [{"type": "file", "file": {"file_data": "data:text/plain,It%20has%20%25PDF-"}}]}
    ]
    assert "It has %PDF-<" in server.post("/apply-template", messages=messages)["prompt"]


def test_each_protocol_takes_a_pdf_and_a_model_that_sees_gets_its_pages_too(server, tmp_path):
    pdf = placed([(50, 700, "The lamp burns whale oil.")], pages=2)
    data = base64.b64encode(pdf).decode()
    document = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}}
    item = {"type": "input_file", "filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data}"}
    chat = [{"role": "user", "content": attached(pdf)[0]["content"][:1]}]
    counts = {
        server.post(CHAT, messages=chat, max_tokens=1)["usage"]["prompt_tokens"],
        server.post("/v1/messages/count_tokens", messages=[{"role": "user", "content": [document]}])["input_tokens"],
        server.post("/v1/responses", input=[{"role": "user", "content": [item]}], max_output_tokens=1)["usage"][
            "input_tokens"
        ],
    }
    assert len(counts) == 1 and text_of(server, pdf).count("The lamp burns whale oil.") == 2

    (splash := Installation(tmp_path)).script(vision=1)
    (tmp_path / "a.pdf").write_bytes(pdf := across_columns())
    with splash.serve("--context", 8000) as seeing:
        seeing.post(CHAT, messages=attached(pdf), max_tokens=1)
        assert "the most is 100" in refusal(seeing, CHAT, messages=attached(placed([], pages=101)))[1]["message"]
    (span,) = splash.log("spans")[-1]["spans"]
    height, width, _ = span["shape"]
    run("pdftoppm", "-singlefile", "-scale-to-x", width, "-scale-to-y", height, tmp_path / "a.pdf", tmp_path / "theirs")
    ours = Image.frombytes("RGB", (width, height), (splash.model / span["file"]).read_bytes())
    ink = [np.asarray(image.convert("L").reduce(8)).ravel() for image in (ours, Image.open(tmp_path / "theirs.ppm"))]
    assert height * width > 900_000 and np.corrcoef(*ink)[0, 1] > 0.9


def readers(server):
    children = (path.read_text().split() for path in Path(f"/proc/{server.process.pid}/task").glob("*/children"))
    return [int(child) for some in children for child in some]


def test_a_bad_pdf_is_a_400_that_names_its_cause_and_costs_the_server_nothing(server, tmp_path):
    (tmp_path / "a.pdf").write_bytes(good := placed([(50, 700, "Hello")]))
    for password in "secret", "":
        run("qpdf", "--encrypt", password, "owner", 256, "--", tmp_path / "a.pdf", tmp_path / f"locked{password}.pdf")
    assert "Hello" in text_of(server, (tmp_path / "locked.pdf").read_bytes())
    packer = zlib.compressobj(1)
    swelling = b"".join(packer.compress(bytes(1 << 24)) for _ in range(80)) + packer.flush()
    cases = [
        ((tmp_path / "lockedsecret.pdf").read_bytes(), "needs a password"),
        (good[: len(good) // 2], "ends early"),
        (b"%PDF-1.4\nnothing\n%%EOF", "damaged"),
        (b"<html>Please sign in</html>", "another kind of file"),
        (b"\0\0\0\x18ftypisom" + bytes(99), "video"),
        (placed([], pages=1001), "has 1001 pages"),
        (by_hand(swelling), "more than 1024 MiB"),
    ]
    for pdf, cause in cases:
        status, error = refusal(server, CHAT, messages=attached(pdf))
        assert status == 400 and cause in error["message"], cause
    assert server.peak_memory() < 200 << 20 and not readers(server)


def test_readers_that_hang_or_crash_hold_up_no_other_request(server):
    endless = by_hand(zlib.compress(b"/Self Do " * 50))
    with ThreadPoolExecutor() as pool:
        refusals = [pool.submit(refusal, server, CHAT, messages=attached(endless + b"\n" * n)) for n in range(2)]
        while len(readers(server)) < 2:
            assert not any(one.done() for one in refusals), [one.result() for one in refusals]
            time.sleep(0.01)
        server.post(CHAT, messages=[{"role": "user", "content": "Hello"}], max_tokens=1)
        crashing, _hanging = readers(server)
        os.kill(crashing, signal.SIGKILL)
        messages = sorted(one.result()[1]["message"] for one in refusals)
    assert "is damaged" in messages[0] and "takes too long" in messages[1] and not readers(server)


@pytest.mark.slow
def test_smollm2_answers_a_question_about_a_pdf(tmp_path):
    facts = (
        "<p>The lighthouse at Skarra was built in 1871.<p>Its keeper is Ingrid Halvorsen.<p>Its lamp burns paraffin."
    )
    (tmp_path / "report.pdf").write_bytes(by_libreoffice(TITLE + facts, tmp_path))
    command = ["env", f"DEWAR_HOME={tmp_path}", DEWAR, "run", "--model", "smol", "--temperature", 0, "--max-tokens", 40]
    answer = run(*command, "--image", tmp_path / "report.pdf", "Who is the keeper of the lighthouse?").stdout
    print(answer)
    assert "Ingrid Halvorsen" in answer

"""Images: the models against transformers, the pixels against its processor, the protocols, and bad files."""

import base64
import contextlib
import io
import struct
import subprocess
import zlib

import images
import numpy as np
import pytest
import tiny_configs
import tiny_weights
from conftest import DEWAR, ROOT, refusal, run, serve
from images import data_url, noise
from mlx_vlm.convert import convert
from PIL import Image, ImageOps
from test_splash import TOKENIZER, Installation
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

FIXTURE = ROOT / "tests/fixtures/qwen3_5"
CHAT = "/v1/chat/completions"
GREEDY = dict(max_tokens=12, temperature=0, ignore_eos=True, logprobs=True, return_token_ids=True)


def showing(url):
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]}
    ]


@pytest.mark.parametrize(
    "config", [tiny_configs.QWEN35, tiny_configs.QWEN35_MOE, tiny_configs.QWEN4_EXP], ids=lambda it: it["model_type"]
)
def test_the_tiny_checkpoints_agree_with_transformers_in_both_layouts(config, tmp_path):
    tiny_weights.write_checkpoint(official := tmp_path / "official", config, seed=3)
    with contextlib.redirect_stdout(io.StringIO()):
        convert(str(official), str(tmp_path / "mlx"), dtype="float32")
    want = images.expected(official)
    for folder, device, bound in [
        (official, "reference", 2e-3),
        (tmp_path / "mlx", "reference", 2e-3),
        (official, "cpu", 0.01),
    ]:
        with serve(folder, "--device", device) as server:
            (choice,) = server.post(CHAT, messages=[{"role": "user", "content": want["content"]}], **GREEDY)["choices"]
        found = [token["logprob"] for token in choice["logprobs"]["content"]]
        error = np.abs(np.subtract(found, want["greedy_logprobs"])).max()
        print(f"{config['model_type']} with images, {folder.name} on {device}: within {error:.1e}")
        assert choice["token_ids"] == want["greedy_ids"] and error < bound


def as_seen(url):
    """Pillow's reading of a file: upright, in 8 bits, and on white."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))))
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def turned(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif


def kinds_of_file():
    """Each with how far two decoders may differ."""
    plain, clear = noise(5, 203, 391), noise(6, 300, 300)
    smooth = noise(7, 12, 20).resize((391, 203), Image.BICUBIC)
    clear.putalpha(noise(8, 300, 300).convert("L"))
    yield from ((data_url(noise(4, *size)), 0) for size in [(1, 1), (256, 320), (3, 590), (1500, 1111), (272, 304)])
    yield from ((data_url(plain.convert(mode)), 0) for mode in ["1", "L", "P"])
    yield from ((data_url(image), 2) for image in [clear, clear.convert("LA")])
    yield data_url(plain.convert("P"), transparency=plain.convert("P").getpixel((0, 0))), 0
    yield data_url(Image.fromarray(np.asarray(plain.convert("L")).astype(np.uint16) * 256)), 0
    yield data_url(plain, "gif", save_all=True, append_images=[smooth]), 0
    yield data_url(clear, "webp", lossless=True), 2
    yield data_url(smooth, "webp"), 3
    yield data_url(plain, exif=turned(3)), 0
    yield from ((data_url(smooth.convert(mode), "jpeg"), 6) for mode in ["L", "RGB", "CMYK"])
    yield from ((data_url(smooth, "jpeg", progressive=True, exif=turned(way)), 6) for way in range(2, 9))


def test_a_splash_child_gets_the_pixels_that_transformers_makes_of_every_kind_of_file(tmp_path):
    (splash := Installation(tmp_path)).script(vision=1)
    processor = Qwen2VLImageProcessorPil(min_pixels=1 << 16, max_pixels=1280 << 10, patch_size=16)
    with splash.serve() as server:
        for index, (url, bound) in enumerate(kinds_of_file()):
            server.post(CHAT, messages=showing(url), max_tokens=1)
            job = splash.log("spans")[-1]
            (span,) = job["spans"]
            markup = TOKENIZER.encode(images.QWEN_MARKUP.format("<|image_pad|>" * span["tokens"])).ids
            assert job["prompt"][span["offset"] - 1 :][: len(markup)] == markup
            seen = processor([as_seen(url)], do_rescale=False, do_normalize=False, return_tensors="np")
            _, rows, columns = seen["image_grid_thw"][0]
            patches = seen["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[..., 0, :, :]
            expected = patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(16 * rows, 16 * columns, 3).astype(int)
            assert span["shape"] == list(expected.shape), index
            found = np.fromfile(splash.model / span["file"], np.uint8).reshape(span["shape"])
            assert np.abs(found - expected).max() <= bound, index
    assert not splash.log("broken")


@pytest.fixture(scope="module")
def server(templates, tmp_path_factory):
    """With a publisher's template."""
    folder = tmp_path_factory.mktemp("vision") / "model"
    run("cp", "-r", FIXTURE, folder)
    run("cp", templates / "qwen3_6.jinja", folder / "chat_template.jinja")
    with serve(folder) as server:
        server.folder = folder
        yield server


def test_every_protocol_and_the_command_line_show_the_same_image(server, tmp_path):
    url, other = data_url(noise(1, 30, 30)), data_url(noise(2, 30, 30))
    off = dict(temperature=0, chat_template_kwargs={"enable_thinking": False}, max_tokens=12, max_output_tokens=12)

    def in_result(url):
        source = {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
        start = {"role": "user", "content": "Look"}
        chat = [start, {"role": "assistant", "content": "", "tool_calls": [call]}]
        chat.append({"role": "tool", "tool_call_id": "1", "content": showing(url)[0]["content"][:1]})
        messages = [start, {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]}]
        result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": source}]}
        items = [start, {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}]
        output = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": url}]}
        theirs = AutoTokenizer.from_pretrained(server.folder).apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, preserve_thinking=True
        )
        assert server.post("/apply-template", messages=chat)["prompt"] == theirs
        response = server.post("/v1/responses", input=[*items, output], **off)
        texts = {
            server.post(CHAT, messages=chat, **off)["choices"][0]["message"]["content"],
            server.post("/v1/messages", messages=[*messages, {"role": "user", "content": [result]}], **off)["content"][
                0
            ]["text"],
            response["output"][0]["content"][0]["text"],
        }
        again = server.post("/v1/responses", previous_response_id=response["id"], input="More", **off)
        whole = server.post(
            "/v1/responses", input=[*items, output, *response["output"], {"role": "user", "content": "More"}], **off
        )
        assert again["output"][0]["content"] == whole["output"][0]["content"]
        return texts

    first, second = in_result(url), in_result(other)
    assert len(first) == len(second) == 1 and first != second

    noise(1, 30, 30).save(file := tmp_path / "écran 1.png")
    with serve(FIXTURE) as plain:
        said = plain.post(CHAT, messages=showing(url), **off)["choices"][0]["message"]["content"]
    flags = ["--model", FIXTURE, "--temperature", 0, "--max-tokens", 12]
    assert run(DEWAR, "run", *flags, "--image", file, "?").stdout.strip()[:8] == said.strip()[:8]
    failed = subprocess.run(
        [DEWAR, "run", "--model", FIXTURE, "--image", __file__, "?"], capture_output=True, text=True
    )
    assert failed.returncode == 1 and "is not a PNG, JPEG, WebP, GIF or PDF" in failed.stderr


def test_the_text_of_an_images_markup_stays_text(server):
    text = images.QWEN_MARKUP.format("<|image_pad|>") + "\ufdd4abc\ufdd5"
    messages = showing(data_url(noise(1, 32, 32)))
    messages[0]["content"].insert(0, {"type": "text", "text": text})
    count = [
        server.post(CHAT, messages=it, max_tokens=1)["usage"]["prompt_tokens"]
        for it in [messages, showing(data_url(noise(1, 32, 32)))]
    ]
    assert count[0] - count[1] > 20


def png(width, height, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + head
        + chunk(b"IDAT", zlib.compress(bytes((width // 8 + 2) * rows)))
        + chunk(b"IEND", b"")
    )


def test_a_bad_image_is_a_400_that_names_its_cause_in_bounded_memory(server):
    def inline(data):
        return "data:image/png;base64," + base64.b64encode(data).decode()

    halves = [
        base64.b64decode(data_url(noise(1, 200, 200), kind).split(",")[1]) for kind in ["png", "jpeg", "webp", "gif"]
    ]
    cases = [
        *((inline(whole[: len(whole) // 2]), "damaged") for whole in halves),
        (inline(png(20_000, 20_000, 20_000)), "20000 by 20000 pixels"),
        (inline(png(2010, 10, 10)), "at most 200 times"),
        (inline(png(8, 8, 8) + bytes(32 << 20)), "over 32 MiB"),
        (inline(b"\0\0\0\x18ftypmp42" + bytes(99)), "video"),
        (data_url(noise(1, 9, 9), "bmp"), "not a PNG, JPEG, WebP or GIF"),
        (inline(b""), "not a PNG"),
        ("data:image/png;base64,%%%", "base64"),
        ("http://127.0.0.1:1/a.png", "fetches no URL"),
    ]
    for url, cause in cases:
        status, error = refusal(server, CHAT, messages=showing(url))
        assert (status, error["param"]) == (400, "messages[0].content[0].image_url.url") and cause in error[
            "message"
        ], cause
    video = [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "x"}}]}]
    assert "video is not supported" in refusal(server, CHAT, messages=video)[1]["message"]
    assert (
        refusal(server, CHAT, messages=showing(data_url(noise(1, 32, 32))) * 99)[1]["code"] == "context_length_exceeded"
    )
    assert server.peak_memory() < 300 << 20
    assert (
        server.post(CHAT, messages=showing(data_url(noise(1, 9, 9))), max_tokens=1)["usage"]["completion_tokens"] == 1
    )

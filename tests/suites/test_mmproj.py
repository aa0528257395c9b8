"""Each kind of vision encoder, and the files beside a GGUF model, as llama.cpp's converter writes them."""

import contextlib
import copy
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import images
import numpy as np
import pytest
import saved_weights
import tiny_configs
import tiny_weights
from conftest import DEWAR, ROOT, run, serve, tool
from test_images import CHAT, GREEDY
from vision_configs import SEEING

CONFIGS = {"qwen3_5": tiny_configs.QWEN35, "qwen3_5_moe": tiny_configs.QWEN35_MOE}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An mmproj holds no limits on the pixels, so these have the published ones."""
    folder = tmp_path_factory.mktemp("mmproj")
    for name, config in copy.deepcopy(CONFIGS).items():
        shares = config["text_config"]["rope_parameters"]["mrope_section"]
        shares[:] = [sum(shares) - 3, 2, 1]
        tiny_weights.write_checkpoint(folder / name, config, seed=3)
        processor = tiny_configs.preprocessor(16) | {
            "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.3, 0.5, 0.7],
        }
        (folder / name / "preprocessor_config.json").write_text(json.dumps(processor))
        # The converter takes `general.basename` from this.
        (folder / name / "README.md").write_text("---\nbasename: Qwen3\n---\n")
    for name, config in SEEING.items():
        saved_weights.write_checkpoint(folder / name, config, seed=3)
    tool("convert_with_llama_cpp.py", folder, *(folder / name for name in CONFIGS | SEEING))
    return folder


@pytest.mark.parametrize("name", CONFIGS | SEEING)
def test_it_agrees_with_transformers(folder, name):
    want = images.expected(folder / name)
    for model, device, bound in [
        (name, "reference", 1e-3),
        (f"{name}.gguf", "reference", 1e-3),
        (f"{name}.gguf", "cpu", 0.01),
    ]:
        with serve(folder / model, "--device", device) as server:
            reply = server.post(CHAT, messages=[{"role": "user", "content": want["content"]}], **GREEDY)
        (choice,) = reply["choices"]
        assert reply["usage"]["prompt_tokens"] == want["prompt_tokens"]
        found = [token["logprob"] for token in choice["logprobs"]["content"]]
        assert choice["token_ids"] == want["greedy_ids"]
        assert np.abs(np.subtract(found, want["greedy_logprobs"])).max() < bound


def arrange(folder, target, model, mmproj):
    (target / model).parent.mkdir(exist_ok=True)
    shutil.copy(folder / "mmproj-qwen3_5-F32.gguf", target / mmproj)
    return shutil.copy(folder / "qwen3_5.gguf", target / model)


@pytest.mark.parametrize(
    ("model", "mmproj", "flags", "sees"),
    [
        ("m-Q4_K_M.gguf", "mmproj-F16.gguf", [], True),
        ("UD-Q4_K_XL/m-UD-Q4_K_XL.gguf", "mmproj-BF16.gguf", [], True),
        ("other/m-Q4_K_M.gguf", "mmproj-F16.gguf", [], False),
        ("m-Q4_K_M.gguf", "mmproj-n-F16.gguf", [], False),
        ("m-Q4_K_M.gguf", "mmproj-F16.gguf", ["--no-mmproj"], False),
    ],
)
def test_it_is_found_where_publishers_put_it(folder, tmp_path, model, mmproj, flags, sees):
    with serve(arrange(folder, tmp_path, model, mmproj), *flags) as server:
        assert server.status()["model"]["vision"] is sees


def overwrite(path, key, value):
    """In place, so a text must keep its length."""
    field = gguf.GGUFReader(path, "r+").fields[key]
    field.parts[field.data[0]][:] = list(value.encode()) if isinstance(value, str) else value


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("clip.projector_type", "qwen2vl_merger", "`clip.projector_type`"),
        ("clip.use_gelu", False, "`clip.use_gelu`"),
        ("clip.vision.attention.layer_norm_epsilon", 1e-3, "layer_norm_epsilon`"),
        ("clip.vision.projection_dim", 128, "is 128, and the model takes 256"),
        ("clip.vision.block_count", 1, "`v.blk.1."),
        ("general.basename", "other", "made for other, and the model is Qwen3"),
    ],
)
def test_one_that_does_not_fit_is_left_out_with_its_cause(folder, tmp_path, key, value, cause):
    model = arrange(folder, tmp_path, "m.gguf", "mmproj.gguf")
    overwrite(tmp_path / "mmproj.gguf", key, value)
    said = run(DEWAR, "run", "--model", model, "--max-tokens", 1, "Hello").stderr
    assert "the vision tower is left out" in said and "mmproj.gguf" in said and cause in said


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder that a hub on loopback serves under every name."""
    (files := tmp_path / "repository").mkdir()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            tree = [
                {"type": "file", "path": str(path.relative_to(files)), "size": path.stat().st_size}
                for path in files.rglob("*.gguf")
            ]
            _, is_file, name = self.path.partition("/resolve/c0ffee/")
            listing = tree if "/tree/" in self.path else {"sha": "c0ffee"}
            body = (files / name).read_bytes() if is_file else json.dumps(listing).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("DEWAR_HOME", str(tmp_path / "home"))
        yield files
        hub.shutdown()


def stored(repository):
    return sorted(path.name for path in (repository.parent / "home/models").rglob("*.gguf"))


def planned_memory():
    model = json.loads(run(DEWAR, "doctor", "--json", "--model", "owner/repo:Q8_0").stdout)["model"]
    return model["vision_bytes"], model["weight_bytes"]


# A store lists its files by name, and the first of these comes before the mmproj.
@pytest.mark.parametrize(("model", "version"), [("Q8_0/A-Q8_0.gguf", 2), ("z-Q8_0.gguf", 3)])
def test_a_model_from_the_hub_comes_with_its_best_one(folder, repository, model, version):
    for mmproj in ["mmproj-F16.gguf", "mmproj-F32.gguf"]:
        name = arrange(folder, repository, model, mmproj).name
    before = planned_memory()
    with serve("owner/repo:Q8_0") as server:
        assert server.status()["model"]["vision"]
    assert stored(repository) == sorted([name, "mmproj-F16.gguf"])
    assert planned_memory() == before and before[0] > 0
    (manifest,) = repository.parent.glob("home/models/owner/repo/*.json")
    assert json.loads(manifest.read_text())["version"] == version
    run(DEWAR, "rm", "owner/repo:Q8_0")
    assert stored(repository) == []


def test_a_model_that_cannot_use_one_comes_without(folder, repository):
    shutil.copy(ROOT / "tests/fixtures/llama.gguf", arrange(folder, repository, "m.gguf", "mmproj-F16.gguf"))
    run(DEWAR, "pull", "owner/repo")
    assert stored(repository) == ["m.gguf"]


@pytest.mark.parametrize("head", ["mtp-z-Q8_0.gguf", "MTP/mtp-z-Q8_0.gguf"])
def test_a_model_from_the_hub_comes_with_its_draft_head(folder, repository, head):
    (repository / "MTP").mkdir()
    shutil.copy(folder / "gemma4.gguf", repository / "z-Q8_0.gguf")
    shutil.copy(folder / "mmproj-gemma4-F32.gguf", repository / "mmproj-F32.gguf")
    for name in [head, "MTP/mtp-z-F16.gguf", "mtp-y-Q8_0.gguf"]:
        shutil.copy(ROOT / "tests/fixtures/gemma4_assistant.gguf", repository / name)
    for _ in ["on the hub", "stored"]:
        with serve("owner/repo:Q8_0", "--draft", "mtp") as server:
            assert server.status()["model"]["vision"]
            assert (
                server.post("/v1/completions", prompt="The keeper", max_tokens=20, ignore_eos=True)["timings"][
                    "draft_n"
                ]
                > 0
            )
    assert stored(repository) == ["mmproj-F32.gguf", "mtp-z-Q8_0.gguf", "z-Q8_0.gguf"]


def test_a_model_of_ollamas_sees_with_its_projector(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    (manifest := tmp_path / "manifests/registry.ollama.ai/library/seer/latest").parent.mkdir(parents=True)
    layers = []
    for index, (kind, name) in enumerate([("model", "qwen3_5.gguf"), ("projector", "mmproj-qwen3_5-F32.gguf")]):
        shutil.copy(folder / name, tmp_path / f"blobs/sha256-{index}")
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{index}", "size": 1})
    manifest.write_text(json.dumps({"layers": layers}))
    url, options = images.data_url(images.noise(1, 40, 50)), {"temperature": 0, "num_predict": 8}
    with serve("seer") as server:
        message = {"role": "user", "content": "What?", "images": [url.partition(",")[2]]}
        found = server.post("/api/chat", model="seer", messages=[message], options=options, stream=False)
    with serve(folder / "qwen3_5.gguf") as server:
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
        expected = server.post(CHAT, messages=[{"role": "user", "content": content}], temperature=0, max_tokens=8)
    assert found["prompt_eval_count"] == expected["usage"]["prompt_tokens"] > 64
    assert found["message"]["content"] == expected["choices"][0]["message"]["content"]

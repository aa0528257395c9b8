"""Embeddings and reranking against sentence-transformers, on real weights and on random ones."""

import contextlib
import shutil
import subprocess

import encoder_models
import gguf
import huggingface_hub
import numpy as np
import openai
import pytest
import torch
import transformers
from conftest import DEWAR, generated, pulled, refusal, serve, tool
from sentence_transformers import CrossEncoder, SentenceTransformer

REAL = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "ms-marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
UNIGRAM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
QUERY = "How does a vacuum flask keep tea hot?"
TEXTS = [
    "A vacuum between two walls stops heat from passing by conduction.",
    "Crème brûlée  à São Paulo, ﬁne ＦＵＬＬ width; 灯台守は海を見る。",
    "def parse_HTTP(reply):\n\treturn reply[:-1]",
    "x",
    "The keeper climbed the tower, and counted the ships. " * 70,
]
FILES = ["minilm", "e5", "xlm-r", "nomic", "nomic-as-published", "qwen3", "ms-marco", "xlm-r-reranker"]
FILES += [f"{name}.gguf" for name in ["minilm", "xlm-r", "nomic", "qwen3", "xlm-r-reranker"]]
YES_OR_NO = ["Qwen3-Reranker-tiny", "Qwen3-Reranker-tiny.gguf"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def write(folder):
        home = tmp_path_factory.mktemp("encoders")
        for name, repository in REAL.items():
            shutil.copytree(pulled(repository, home), folder / name)
        for file in ["tokenizer.json", "tokenizer_config.json", "sentencepiece.bpe.model"]:
            huggingface_hub.hf_hub_download(UNIGRAM, file, local_dir=home / "unigram")
        encoder_models.write_all(folder, folder / "minilm", home / "unigram")
        converted = [name.removesuffix(".gguf") for name in FILES + YES_OR_NO if name.endswith(".gguf")]
        tool("convert_with_llama_cpp.py", folder, *(folder / name for name in [*converted, "ms-marco"]))

    return generated("encoders", write)


@contextlib.contextmanager
def serving(folder, names, *flags):
    """A GGUF file is called by its stem, so those get a server apart from the folders."""
    first, *others = [folder / name for name in names]
    with serve(first, *(part for other in others for part in ["--model", other]), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def server_of(folder):
    groups = [[name for name in FILES + YES_OR_NO if name.endswith(".gguf") == is_gguf] for is_gguf in [False, True]]
    with serving(folder, groups[0]) as of_folders, serving(folder, groups[1]) as of_files:
        yield lambda name: (of_files if name.endswith(".gguf") else of_folders, name.removesuffix(".gguf"))


def vectors(server, model, texts, **more):
    return np.array(
        [item["embedding"] for item in server.post("/v1/embeddings", model=model, input=texts, **more)["data"]]
    )


def scores(server, model, documents, **more):
    results = server.post("/v1/rerank", model=model, query=QUERY, documents=documents, **more)["results"]
    assert results == sorted(results, key=lambda result: -result["relevance_score"])
    return np.array([result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])])


@pytest.mark.parametrize("name", [name for name in FILES if "rerank" not in name and "marco" not in name])
def test_vectors_are_those_of_sentence_transformers_in_any_batch(folder, server_of, name):
    server, model = server_of(name)
    oracle = SentenceTransformer(str(folder / model.removesuffix("-as-published")), device="cpu")
    oracle.max_seq_length = min(oracle.max_seq_length, 128 if "xlm" in name else 512)
    found = vectors(server, model, TEXTS, truncate_prompt_tokens=oracle.max_seq_length)
    cosines = (found * oracle.encode(TEXTS, normalize_embeddings=True)).sum(1)
    print(f"{name}: the least cosine is {cosines.min():.7f}")
    assert cosines.min() > 0.99999
    alone = [vectors(server, model, text)[0] for text in TEXTS[:-1]]
    assert (vectors(server, model, TEXTS[:-1] * 9) == alone * 9).all() and (found[:-1] == alone).all()


@pytest.mark.parametrize("name", ["ms-marco", "xlm-r-reranker", "xlm-r-reranker.gguf"])
def test_scores_are_those_of_sentence_transformers(folder, server_of, name):
    server, model = server_of(name)
    oracle = CrossEncoder(str(folder / model), device="cpu", max_length=128 if "xlm" in name else None)
    error = np.abs(
        scores(server, model, TEXTS, truncate=True) - oracle.predict([(QUERY, text) for text in TEXTS])
    ).max()
    print(f"{name}: a score is off by at most {error:.5f}")
    assert error < (0.02 if name == "ms-marco" else 1e-3)
    status, error = refusal(server, "/v1/rerank", model=model, query=QUERY, documents=TEXTS)
    assert (status, error["param"]) == (400, "documents[4]")


@pytest.mark.parametrize("name", YES_OR_NO)
def test_a_language_models_score_is_its_chance_of_yes(folder, server_of, name):
    server, model = server_of(name)
    template = gguf.GGUFReader(folder / f"{model}.gguf").fields["tokenizer.chat_template.rerank"].contents()
    tokenizer, oracle = (
        kind.from_pretrained(folder / model) for kind in [transformers.AutoTokenizer, transformers.AutoModelForCausalLM]
    )
    answers, expected = tokenizer.convert_tokens_to_ids(["yes", "no"]), []
    for text in TEXTS[:-1]:
        ids = torch.tensor([tokenizer.encode(template.replace("{query}", QUERY).replace("{document}", text))])
        expected.append(oracle(ids).logits[0, -1, answers].softmax(0)[0].item())
    assert np.abs(scores(server, model, TEXTS, truncate=True)[:-1] - expected).max() < 1e-3


@pytest.mark.parametrize("flags", [("--quant", "8bit"), ("--device", "gpu"), ("--device", "reference")])
def test_other_devices_and_8_bits_are_close_and_as_exact(folder, server_of, flags):
    texts = TEXTS[:-1]
    with serving(folder, ["minilm", "xlm-r-reranker"], *flags) as server:
        found = vectors(server, "minilm", texts)
        assert (found * vectors(*server_of("minilm"), texts)).sum(1).min() > 0.999
        assert (found[1] == vectors(server, "minilm", texts[1])).all()
        assert np.abs(scores(server, "other", texts) - scores(*server_of("xlm-r-reranker"), texts)).max() < 0.02


def test_the_clients_forms(server_of):
    server, model = server_of("minilm")
    reply = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").embeddings.create(
        model="text-embedding-3-small", input=TEXTS[:2]
    )
    assert (np.float32([item.embedding for item in reply.data]) == np.float32(vectors(server, model, TEXTS[:2]))).all()
    assert (reply.model, reply.usage.prompt_tokens > 20) == (model, True)
    (best,) = server.post(
        "/v2/rerank", query=QUERY, documents=[{"text": text} for text in TEXTS[2::-1]], top_n=1, return_documents=True
    )["results"]
    assert (best["index"], best["document"]) == (2, {"text": TEXTS[0]})
    assert server.post("/rerank", query=QUERY, texts=TEXTS[:1]) == [{"index": 0, "score": best["relevance_score"]}]


def test_a_reranker_that_lost_its_pooler_in_conversion_is_refused(folder):
    done = subprocess.run(
        [DEWAR, "serve", "--check", "--model", folder / "ms-marco.gguf"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "`pooler`" in done.stderr

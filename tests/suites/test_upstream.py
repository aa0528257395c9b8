"""`--engine upstream`, against real llama-servers and a stand-in for vLLM's and SGLang's route."""

import contextlib
import json
import socket
import ssl
import subprocess
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tokenizers
from conftest import DEWAR, ROOT, llama_cpp, refusal, run, serve, started

TINY = ROOT / "tests/fixtures/llama"
COUNTING = "one two three four five " * 8


@contextlib.contextmanager
def llama_server(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["-m", model, "--host", "127.0.0.1", "--port", port, "-c", 1024, "-np", 1, "-t", 1]
    with started([llama_cpp("llama-server"), *flags], "listening on") as server:
        yield server


def behind(model, *urls):
    return serve(model, "--engine", "upstream", *(f"--upstream={url}" for url in urls))


def failure(*flags):
    done = subprocess.run([DEWAR, "serve", "--port", "0", *flags], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    return done.stderr


@pytest.fixture(scope="module")
def pair(smol):
    with llama_server(smol["Q8_0"]) as upstream, behind(smol["folder"], f"{upstream.url}/v1/") as server:
        yield upstream, server


@pytest.mark.parametrize("text", ["The capital of France is", "灯台🦀" * 4])
def test_greedy_tokens_equal_those_of_llama_server_asked_directly(pair, text):
    upstream, server = pair
    prompt = server.post("/tokenize", content=text)["tokens"]
    direct = upstream.post("/completion", prompt=prompt, n_predict=16, temperature=0, return_tokens=True)["tokens"]
    reply = server.post("/v1/completions", prompt=prompt, max_tokens=16, temperature=0, return_token_ids=True)
    assert reply["choices"][0]["token_ids"] == direct and reply["timings"]["cache_n"] > 0


def test_a_limit_inside_a_character_ends_the_reply(pair):
    for limit, text in [(1, ""), (4, "灯")]:
        (choice,) = pair[1].post("/v1/completions", prompt="灯台🦀" * 4, max_tokens=limit, temperature=0)["choices"]
        assert (choice["text"], choice["finish_reason"]) == (text, "length")


def test_chat_grammars_and_ignore_eos_work_and_the_rest_is_refused_by_name(pair):
    def chat(**more):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        return server.post("/v1/chat/completions", messages=question, temperature=0, **more)

    server = pair[1]
    plain = chat()
    assert "Paris" in plain["choices"][0]["message"]["content"] and plain["choices"][0]["finish_reason"] == "stop"
    longer = plain["usage"]["completion_tokens"] + 5
    assert chat(ignore_eos=True, max_tokens=longer)["usage"]["completion_tokens"] == longer
    properties = {"city": {"enum": ["Paris", "Rome"]}}
    schema = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}
    shaped = chat(
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}, max_tokens=60
    )
    assert json.loads(shaped["choices"][0]["message"]["content"])["city"] in properties["city"]["enum"]
    animals = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["🦀", "灯"]}}}
    assert json.loads(chat(response_format=animals, max_tokens=60)["choices"][0]["message"]["content"]) in ["🦀", "灯"]
    for field, value in [("logprobs", 1), ("cache_salt", "a")]:
        status, error = refusal(server, "/v1/completions", prompt="Hi", **{field: value})
        assert (status, error["param"]) == (400, field)
    status = server.status()
    assert status["engine"] == {"name": "upstream", "is_exact": False} and pair[0].url in status["summary"]["runs"]


def test_a_start_that_cannot_work_says_why(pair, smol):
    flags = ["--engine", "upstream", "--upstream", pair[0].url]
    assert "its tokenizer differs" in failure(*flags, "--model", TINY)
    assert "more than its 1024 tokens" in failure(*flags, "--model", smol["Q4_0"], "--context", "2000")
    assert "needs --model" in failure(*flags)
    assert "needs --engine upstream" in failure(*flags[2:], "--model", TINY)
    assert "not a loopback address" in failure(*flags, "--upstream", "https://upstream.invalid", "--private")


def test_a_reply_goes_on_when_one_of_two_is_lost_and_without_both_clients_are_told_to_wait(smol):
    with (
        llama_server(smol["Q8_0"]) as first,
        llama_server(smol["Q8_0"]) as second,
        behind(smol["Q8_0"], first.url, second.url) as server,
    ):
        body = dict(prompt=COUNTING.strip(), max_tokens=40, temperature=0)
        assert server.post("/v1/completions", **body | dict(max_tokens=1))["timings"]["cache_n"] == 0
        request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body | dict(stream=True)).encode())
        chunks = []
        with urllib.request.urlopen(request) as response:
            for line in filter(lambda line: line.startswith(b"data: {"), response):
                chunks.append(json.loads(line[6:]))
                if len(chunks) == 5:
                    first.process.kill()
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " " + COUNTING.strip()
        assert server.post("/v1/completions", **body | dict(max_tokens=1))["timings"]["cache_n"] > 30
        second.process.kill()
        second.process.wait()
        assert refusal(server, "/v1/completions", prompt="Hi")[0] == 503
        server.process.terminate()
        assert f"the upstream at {first.url} has failed" in server.process.stderr.read()


class OpenAiStyle(BaseHTTPRequestHandler):
    """Takes only the fields that both vLLM 0.35.0 and SGLang 1.0.1 declare, and within both their ranges."""

    FIELDS = {"model", "prompt", "stream", "temperature", "top_p", "min_p", "top_k", "seed", "max_tokens", "logit_bias"}
    FIELDS |= {
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "return_token_ids",
        "cache_salt",
        "ignore_eos",
    }
    tokenizer = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        if self.headers["Authorization"] != "Bearer theirs":
            return self.reply(401, '{"error": "Unauthorized"}')
        self.reply(200, json.dumps({"data": [{"id": "served", "owned_by": "vllm", "max_model_len": 300}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert body["model"] == "served" and self.headers["Authorization"] == "Bearer theirs"
        if self.path == "/tokenize":
            encoded = self.tokenizer.encode(body["prompt"], add_special_tokens=body["add_special_tokens"])
            return self.reply(200, json.dumps({"tokens": encoded.ids}))
        assert set(body) == self.FIELDS and 0 <= body["seed"] < 2**63 and body["top_k"] != 0
        assert 0 < body["max_tokens"] <= 300 - len(body["prompt"])
        assert body["cache_salt"] is None or body["cache_salt"].isalnum()
        if body["temperature"] == 1.5:
            return self.reply(400, '{"error": {"message": "too warm"}}')
        choices = [dict(text="x", token_ids=[40, 41]), dict(text="", token_ids=[42], finish_reason="length")]
        self.reply(
            200, "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices) + "data: [DONE]\n\n"
        )


def test_vllms_and_sglangs_route_gets_its_own_key_and_fields():
    with ThreadingHTTPServer(("127.0.0.1", 0), OpenAiStyle) as upstream:
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        flags = ["--engine", "upstream", "--upstream", f"http://127.0.0.1:{upstream.server_port}"]
        assert "check --upstream-key" in failure(*flags, "--model", TINY)
        with serve(TINY, *flags, "--upstream-key", "theirs") as server:
            (choice,) = server.post("/v1/completions", prompt="Hi", max_tokens=999, seed=-2, return_token_ids=True)[
                "choices"
            ]
            assert (choice["token_ids"], choice["finish_reason"]) == ([40, 41, 42], "length")
            status, error = refusal(server, "/v1/completions", prompt="Hi", temperature=1.5, cache_salt="a@b/c")
            assert status == 400 and "too warm" in error["message"]
            assert refusal(server, "/v1/completions", prompt="Hi", temperature=3)[1]["param"] == "temperature"
        upstream.shutdown()


def test_an_upstream_over_tls_needs_a_certificate_that_the_system_trusts(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    run("openssl", "req", "-x509", "-nodes", "-subj", "/CN=upstream", *extensions, "-keyout", key, "-out", certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), OpenAiStyle) as upstream:
        upstream.socket = context.wrap_socket(upstream.socket, server_side=True)
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        url = f"https://127.0.0.1:{upstream.server_port}"
        flags = ["--engine", "upstream", "--upstream", url, "--upstream-key", "theirs"]
        assert "certificate" in failure(*flags, "--model", TINY)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with serve(TINY, *flags) as server:
            (choice,) = server.post("/v1/completions", prompt="Hi", return_token_ids=True)["choices"]
            assert choice["token_ids"] == [40, 41, 42]
        upstream.shutdown()

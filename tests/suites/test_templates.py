"""The publishers' chat templates give the very text that transformers gives, through the server."""

import json
import re
import shutil

import pytest
from conftest import ROOT, TEMPLATES, serve
from transformers import AutoTokenizer

pytestmark = pytest.mark.templates

NAMES = sorted(path.name for path in TEMPLATES.glob("*.jinja"))
PROPERTIES = {
    "path": {"type": "string", "description": " Where, e.g. 'a<b>.txt' or 灯台 ", "maxLength": 524288},
    "mode": {"type": ["string", "null"], "enum": ["r", None], "default": None},
    "ratio": {"type": "number", "minimum": 1e-7, "maximum": 1e22, "default": 2.0},
    "deep": {"type": "boolean", "default": False},
    "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}},
    "any": {},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["path"], "$defs": {"Edit": {"type": "object"}}}
TOOLS = [
    {"type": "function", "function": {"name": "edit", "description": 'Edits "a" file.\nÉ & <b>', "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}},
]
ARGUMENTS = {
    "path": 'a\n"b" é\\',
    "mode": None,
    "ratio": 1e-7,
    "deep": True,
    "edits": [{"at": 1.0, "x": None}],
    "any": 7,
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


LOOP = [
    say("system", "Be brief.\n"),
    say("user", "  Edit it {{ now }} 🦀\r\n"),
    say(
        "assistant", "Sure.", reasoning_content="\nFirst this.\n", tool_calls=[call("edit", ARGUMENTS), call("now", {})]
    ),
    say("tool", "done\n", tool_call_id="edit"),
    say("tool", "", tool_call_id="now"),
    say("assistant", "", tool_calls=[call("now", {})]),
    say("tool", "noon", tool_call_id="now"),
    say("assistant", "All done.", reasoning_content="That was it."),
    say("user", "Thanks."),
    say("user", "Again?"),
]
CONVERSATIONS = [LOOP[1:2], LOOP[:2], LOOP[:5], LOOP[1:7], LOOP[:9], LOOP]
VARIABLES = [
    {},
    {"enable_thinking": False},
    {"enable_thinking": True, "reasoning_effort": "low"},
    {"preserve_thinking": False, "truncate_history_thinking": False},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = shutil.copytree(ROOT / "tests/fixtures/qwen3_5", tmp_path_factory.mktemp("templates") / "model")
    config = json.loads((path / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 16384
    (path / "config.json").write_text(json.dumps(config))
    return path


def prompt(server, tokenizer, **body):
    reply = server.post("/v1/chat/completions", max_tokens=0, return_token_ids=True, **body)
    return tokenizer.decode(reply["prompt_token_ids"], clean_up_tokenization_spaces=False)


def test_the_templates_are_there():
    assert len(NAMES) >= 11, f"{TEMPLATES} must hold them; DEWAR_TEST_TEMPLATES names another folder"


@pytest.mark.parametrize("name", NAMES)
def test_a_template_renders_as_in_transformers(folder, name):
    shutil.copyfile(TEMPLATES / name, folder / "chat_template.jinja")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with serve(folder, "--cache-disk", "off") as server:
        for messages in CONVERSATIONS:
            for tools, variables in [(None, {}), *((TOOLS, variables) for variables in VARIABLES)]:
                options = {"preserve_thinking": True} | variables
                expected = tokenizer.apply_chat_template(
                    messages, tools=tools, tokenize=False, add_generation_prompt=True, **options
                )
                # Flint's template has no switch, so thinking is turned off by an empty block. Past turns without
                # reasoning get one too, as they had when they were written.
                if name == "flint.jinja" and variables.get("enable_thinking") is False:
                    expected = re.sub(r"(?<=<\|assistant\|>)(?!<think>)", "<think></think>", expected)
                found = prompt(server, tokenizer, messages=messages, tools=tools, chat_template_kwargs=variables)
                assert found == expected

        # What agents send, and some templates would refuse.
        late = [*LOOP[:5], say("developer", "A new day.")]
        for effort in ["none", "minimal", "high", "max"]:
            assert "A new day." in prompt(server, tokenizer, messages=late, tools=TOOLS, reasoning_effort=effort)
        assert "Be brief." in prompt(server, tokenizer, messages=LOOP[:1])

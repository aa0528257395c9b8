"""System One through its own library, and judgments against transformers."""

import hashlib
import json

import pytest
import torch
import typesafe_sdk as typesafe
from conftest import serve
from transformers import AutoModelForCausalLM, AutoTokenizer

STATE = {"log": [f"Day {day}: the lamp was lit, and the keeper wrote it down." for day in range(150)], "last": "é"}
QUESTIONS = {
    "lit": typesafe.Noul(instructions="Was the lamp lit?"),
    "who": typesafe.Choice(instructions="Who wrote?", criteria={"keeper": None, "cook": "The cook", "cat": None}),
    "calm": typesafe.Score(criteria=["stormy", "mixed", "calm"]),
}


@pytest.fixture(scope="module")
def server(smol):
    with serve(smol["folder"]) as running:
        yield running


@pytest.mark.slow
def test_the_library_gets_all_three_types_on_a_long_state(server):
    client = typesafe.TypeSafeClient(base_url=server.url, api_key="none", timeout=300)
    assert client.models.list().models[0].name
    reply = client.system_one(state=STATE, questions=QUESTIONS)
    who, calm = reply.choices["who"], reply.scores["calm"]
    assert reply.request_id and reply.usage.input_tokens > 3 * 2048 and 0 < reply.nouls["lit"].noul < 1
    assert who.choice == max(who.probabilities, key=who.probabilities.get)
    assert calm.score == pytest.approx(sum(int(level) * p for level, p in calm.probabilities.items()))
    with pytest.raises(typesafe.TypeSafeError, match="criteria"):
        client.system_one(state=STATE, questions={"many": typesafe.Score(criteria=["level"] * 256)})


def test_a_judgment_has_the_logits_that_transformers_gives(server, smol):
    options = [{"id": "yes", "description": "It is"}, {"id": "no", "description": "It is not <b>é</b>"}]
    reply = server.post("/v1/judgments", id="1", question="Is it warm?", state={"degrees": 31.0}, options=options)
    lettered = [
        {"letter": letter, "description": one["description"]} for letter, one in zip("AB", options, strict=True)
    ]
    document = {"evidence": {"degrees": 31.0}, "criterion": "Is it warm?", "options": lettered}
    system = (
        "The user sends a JSON document. Weigh its evidence against its criterion, and decide which one of its "
        "options fits best. Your whole reply is the letter of that option, in capitals."
    )
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": json.dumps(document, ensure_ascii=False)},
    ]
    tokenizer = AutoTokenizer.from_pretrained(smol["folder"])
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert (reply["prompt_version"], reply["prompt_sha256"]) == (
        "dewar-options-v1",
        hashlib.sha256(text.encode()).hexdigest(),
    )
    assert server.post("/apply-template", messages=messages) == {"prompt": text}

    slots = tokenizer.convert_tokens_to_ids(["A", "B"])
    model = AutoModelForCausalLM.from_pretrained(smol["folder"], dtype=torch.float32)
    with torch.no_grad():
        logits = model(tokenizer(text, return_tensors="pt").input_ids).logits[0, -1, slots]
    assert reply["answer_token_ids"] == slots
    assert reply["option_logits"] == pytest.approx(logits.tolist(), abs=0.02)
    assert reply["probabilities"] == pytest.approx(logits.softmax(0).tolist(), abs=0.01)

"""The vendors' Python libraries, against real SmolLM2. It is small, so grammars make it call tools."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from conftest import serve

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
RESULT = "It is snowing in Paris."
TOO_LONG = [{"role": "user", "content": "word " * 9000}]


class Weather(pydantic.BaseModel):
    """Gets the weather in a city."""

    city: Literal["Paris", "Rome"]
    days: int = pydantic.Field(ge=1, le=9)


class Place(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=30)


class Capital(pydantic.BaseModel, extra="forbid"):
    place: Place
    is_large: bool | None


@pytest.fixture(scope="module")
def server(smol):
    with serve(smol["Q8_0"]) as running:
        yield running


@pytest.fixture
def chat(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", _strict_response_validation=True)


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", _strict_response_validation=True)


def test_a_chat_tool_loop(chat):
    ask = dict(model="any", tools=[openai.pydantic_function_tool(Weather)], temperature=0, max_tokens=60)
    forced = dict(messages=QUESTION, tool_choice="required", parallel_tool_calls=False)
    (whole,) = chat.chat.completions.parse(**ask, **forced).choices
    with chat.chat.completions.stream(**ask, **forced) as stream:
        (streamed,) = stream.get_final_completion().choices
    (call,) = streamed.message.tool_calls
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Weather)
    assert call.function.arguments == whole.message.tool_calls[0].function.arguments

    history = [*QUESTION, streamed.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    answer = chat.chat.completions.create(**ask, messages=history, tool_choice="none")
    assert answer.choices[0].message.content and not answer.choices[0].message.tool_calls
    assert answer.usage.prompt_tokens_details.cached_tokens > 100


def test_a_responses_tool_loop(chat):
    tool = {"type": "function", "name": "weather", "parameters": Weather.model_json_schema(), "strict": True}
    ask = dict(model="any", tools=[tool], temperature=0, max_output_tokens=60)
    with chat.responses.stream(**ask, input=QUESTION, tool_choice={"type": "function", "name": "weather"}) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    (call,) = first.output
    assert len(deltas) > 3 and Weather.model_validate_json("".join(deltas)) and "".join(deltas) == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    stored = chat.responses.create(**ask, previous_response_id=first.id, input=[result], tool_choice="none")
    events = list(chat.responses.create(**ask, input=[*QUESTION, call, result], tool_choice="none", stream=True))
    assert stored.output_text and stored.output_text == events[-1].response.output_text
    assert chat.responses.retrieve(stored.id).output == stored.output
    items = chat.responses.input_items.list(stored.id, order="asc", limit=2)
    assert [item.type for item in items] == ["message", "function_call", "function_call_output"]


def test_responses_counts_and_scores_as_chat_does(chat):
    ask = dict(model="any", temperature=0, top_logprobs=2)
    response = chat.responses.create(
        **ask, input=CAPITAL, max_output_tokens=4, include=["message.output_text.logprobs"]
    )
    (choice,) = chat.chat.completions.create(**ask, messages=CAPITAL, max_tokens=4, logprobs=True).choices
    scores = [response.output[0].content[0].logprobs, choice.logprobs.content]
    assert len(scores[0]) == 4 and [one.model_dump() for one in scores[0]] == [one.model_dump() for one in scores[1]]
    assert chat.responses.input_tokens.count(input=CAPITAL).input_tokens == response.usage.input_tokens


def test_a_messages_tool_loop(claude):
    tool = {"name": "weather", "input_schema": Weather.model_json_schema()}
    ask = dict(model="any", tools=[tool], max_tokens=60, extra_body={"temperature": 0})
    forced = dict(messages=QUESTION, tool_choice={"type": "tool", "name": "weather"})
    with claude.messages.stream(**ask, **forced) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert first.stop_reason == "tool_use" and Weather(**call.input)
    assert claude.messages.create(**ask, **forced).content[0].input == call.input
    counted = claude.messages.count_tokens(model="any", messages=QUESTION, tools=[tool]).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    (block,) = claude.messages.create(**ask, messages=history, tool_choice={"type": "none"}).content
    assert block.text


def test_structured_output(chat, claude):
    choices = chat.chat.completions.parse(model="any", messages=CAPITAL, response_format=Capital, n=3, seed=1).choices
    assert [type(choice.message.parsed) for choice in choices] == [Capital] * 3
    assert isinstance(chat.responses.parse(model="any", input=CAPITAL, text_format=Capital).output_parsed, Capital)
    config = {"format": {"type": "json_schema", "schema": Capital.model_json_schema()}}
    (block,) = claude.messages.create(model="any", messages=CAPITAL, max_tokens=500, output_config=config).content
    assert Capital(**json.loads(block.text))


def test_a_prefill_and_a_stop_sequence(claude):
    messages = [*CAPITAL, {"role": "assistant", "content": "The capital of France is"}]
    reply = claude.messages.create(
        model=claude.models.list().data[0].id,
        messages=messages,
        max_tokens=20,
        stop_sequences=["."],
        extra_body={"temperature": 0},
    )
    assert (reply.content[0].text, reply.stop_reason) == (" Paris", "stop_sequence")


def test_errors(chat, claude):
    for ask in [
        lambda: chat.chat.completions.create(model="any", messages=TOO_LONG, stream=True),
        lambda: chat.responses.create(model="any", input=TOO_LONG),
    ]:
        with pytest.raises(openai.BadRequestError, match="prompt is too long") as caught:
            ask()
        assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        chat.responses.retrieve("resp_0")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(model="any", messages=TOO_LONG, max_tokens=1, stream=True)
    with pytest.raises(anthropic.BadRequestError, match="tool_choice"):
        claude.messages.create(model="any", messages=CAPITAL, max_tokens=1, tool_choice={"type": "any"})

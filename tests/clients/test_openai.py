"""OpenAI's own library, unchanged."""

import math
import re
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic
import pytest
from conftest import FIXTURES, MODEL, serve

QUESTION: dict[str, Any] = {
    "model": MODEL,
    "messages": [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}],
    "temperature": 0,
    "max_completion_tokens": 40,
}


def question(**settings: object) -> dict[str, Any]:
    return QUESTION | settings


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]
    is_capital: bool


def test_models(client: openai.OpenAI) -> None:
    assert [model.id for model in client.models.list()] == [MODEL]
    assert client.models.retrieve(MODEL).id == MODEL


def test_a_stream_adds_up_to_the_whole_reply(client: openai.OpenAI) -> None:
    settings = question(max_completion_tokens=10, logprobs=True, top_logprobs=2, stop=None)
    whole = client.chat.completions.create(**settings)
    with client.chat.completions.stream(**settings, stream_options={"include_usage": True}) as stream:
        assert any(event.type == "content.delta" for event in stream)
        streamed = stream.until_done().current_completion_snapshot
    assert "Paris" in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].logprobs == whole.choices[0].logprobs
    assert streamed.usage and streamed.usage.total_tokens == whole.usage.total_tokens


def test_a_reply_is_parsed_into_a_type(client: openai.OpenAI) -> None:
    city = client.chat.completions.parse(**QUESTION, response_format=City).choices[0].message.parsed
    assert city and city.name == "Paris"


def test_a_streamed_call_is_parsed_and_can_be_answered(client: openai.OpenAI) -> None:
    settings = question(tools=[openai.pydantic_function_tool(City)], max_completion_tokens=100)
    with client.chat.completions.stream(
        **settings, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls" and choice.message.tool_calls
    (call,) = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, City)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Correct."}
    history: dict[str, Any] = {
        "messages": [*QUESTION["messages"], choice.message, result],
        "max_completion_tokens": 2,
    }
    assert client.chat.completions.create(**settings | history).usage.prompt_tokens_details.cached_tokens > 0


def test_reasoning_and_vllms_fields(client: openai.OpenAI) -> None:
    extra = {"chat_template_kwargs": {"open_thinking": True}, "top_k": -1, "min_p": 0.05, "min_tokens": 6}
    extra |= {"repetition_penalty": 1.1, "ignore_eos": True}
    reply = client.chat.completions.create(**question(max_completion_tokens=6), extra_body=extra)
    assert reply.choices[0].message.reasoning_content and reply.choices[0].message.content == ""
    assert reply.usage.completion_tokens_details.reasoning_tokens == 6


def test_completions_continue_and_score_text(client: openai.OpenAI) -> None:
    settings: dict[str, Any] = {
        "model": MODEL,
        "prompt": "one, two, three,",
        "temperature": 0,
        "max_tokens": 3,
    }
    generated = client.completions.create(**settings, logprobs=1).choices[0]
    assert generated.text.startswith(" four") and generated.finish_reason == "length"

    # The library's types have no room for what OpenAI sends here: a null for the first token, and until the last chunk.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="unused")
    chunks = lenient.completions.create(**settings, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == generated.text
    text = {"prompt": settings["prompt"] + generated.text, "max_tokens": 0}
    scored = lenient.completions.create(**settings | text, echo=True, logprobs=1).choices[0].logprobs
    assert (
        scored.token_logprobs[0] is None and scored.token_logprobs[-3:] == generated.logprobs.token_logprobs
    )


def test_embeddings(client: openai.OpenAI) -> None:
    # The library asks for base 64 and decodes it, after the point at which it would validate.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="unused")
    packed = lenient.embeddings.create(model=MODEL, input=["A cat.", "A dog."]).data
    (plain,) = client.embeddings.create(model=MODEL, input="A dog.", encoding_format="float").data
    assert packed[1].embedding == plain.embedding != packed[0].embedding
    assert math.hypot(*plain.embedding) == pytest.approx(1, abs=1e-4)


def test_errors_are_the_librarys_own(client: openai.OpenAI) -> None:
    with pytest.raises(openai.NotFoundError) as missing:
        client.chat.completions.create(**question(model="other"))
    assert missing.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        schema: Any = {
            "type": "json_schema",
            "json_schema": {"name": "list", "schema": {"uniqueItems": True}},
        }
        client.chat.completions.create(**QUESTION, response_format=schema, stream=True)


def test_a_request_that_gets_a_500_is_sent_once(tmp_path: Path) -> None:
    template = tmp_path / "broken.jinja"
    template.write_text("{{ no_such_function() }}")
    sent: list[object] = []
    with serve(str(FIXTURES / "models" / "llama"), template) as served:
        counting = openai.DefaultHttpxClient(event_hooks={"request": [sent.append]})
        client = openai.OpenAI(base_url=f"http://{served.http}/v1", api_key="unused", http_client=counting)
        assert client.max_retries == 2
        with pytest.raises(openai.InternalServerError, match="no_such_function"):
            client.chat.completions.create(**question(model="llama"))
    assert len(sent) == 1


def test_a_response_is_streamed_parsed_and_answered(client: openai.OpenAI) -> None:
    settings: dict[str, Any] = {"model": MODEL, "input": "What is the capital of France?", "temperature": 0}
    assert client.responses.parse(**settings, text_format=City).output_parsed.name == "Paris"

    scored = settings | {
        "max_output_tokens": 8,
        "top_logprobs": 1,
        "include": ["message.output_text.logprobs"],
    }
    with client.responses.stream(**scored) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
    assert text == client.responses.create(**scored).output_text and "Paris" in text

    tools = [{"type": "function", "name": "city", "parameters": City.model_json_schema(), "strict": True}]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with client.responses.stream(**settings, **forced) as stream:
        (call,) = stream.get_final_response().output
    assert City.model_validate_json(call.arguments)

    thinking = {"chat_template_kwargs": {"open_thinking": True}}
    events = list(client.responses.create(**settings, max_output_tokens=4, extra_body=thinking, stream=True))
    assert events[-1].response.output[0].content[0].text == "".join(getattr(e, "delta", "") for e in events)


def test_offsets_point_into_the_echoed_text(client: openai.OpenAI) -> None:
    lenient = openai.OpenAI(base_url=client.base_url, api_key="unused")
    reply = lenient.completions.create(model=MODEL, prompt="𝔸鱻 is", echo=True, logprobs=0, max_tokens=0)
    assert reply.choices[0].logprobs.text_offset[-1] == 2


def test_vllms_grammars_and_restrictions(client: openai.OpenAI) -> None:
    def answer(**fields: object) -> str:
        return client.chat.completions.create(**QUESTION, extra_body=fields).choices[0].message.content

    assert answer(structured_outputs={"choice": ["Rome", "Paris", "Par"]}) == "Paris"
    assert "Paris" not in answer(bad_words=["Paris"])
    nested = """
        root ::= "(" root ")" | word ("," ws word){1,2}  # A comment.
        word ::= [A-Z] [^\\x00-\\x60\\u007b-\\U0010ffff]{1,5}
        ws ::= | " "
    """
    assert re.fullmatch(r"\(*[A-Z][a-z]{1,5}(, ?[A-Z][a-z]{1,5}){1,2}\)*", answer(guided_grammar=nested))

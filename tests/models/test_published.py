"""Real weights: log-probs against transformers, a chat, reasoning and a tool round trip."""

import json
from collections.abc import Iterator
from typing import Any

import openai
import pytest
import torch
from serving import serve
from transformers import AutoModelForCausalLM, AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Its type is that of the hybrids, but all its layers have attention.
GRANITE_4 = "ibm-granite/granite-4.0-350m"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
SMOL = "HuggingFaceTB/SmolLM3-3B"
TEXT = (
    "The tide comes in twice a day, because the Moon pulls on the near side of the Earth more than on "
    "its centre, and on its centre more than on its far side. When the Sun lines up with the Moon, at "
    "new and at full moon, the two pulls add up and the tides are strongest. Sailors call these spring "
    "tides, whatever the season. A week later the pulls work at right angles, and give the neap tides."
)
Reference = tuple[list[int], torch.Tensor, torch.Tensor]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_temperature",
        "description": "Returns the current temperature in a city, in degrees Celsius.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


@pytest.fixture(scope="module", params=[GRANITE, GRANITE_4, OLMO, SMOL])
def model(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(scope="module")
def reference(model: str) -> Reference:
    """The tokens of TEXT, and their log-probs as transformers computes them in bf16 and in f32."""
    tokens = AutoTokenizer.from_pretrained(model).encode(TEXT)
    ids = torch.tensor([tokens])

    @torch.no_grad()
    def score(dtype: torch.dtype) -> torch.Tensor:
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)(ids).logits
        return logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

    return tokens, score(torch.bfloat16), score(torch.float32)


@pytest.fixture(scope="module")
def client(model: str) -> Iterator[openai.OpenAI]:
    with serve(model) as address:
        yield openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0)


def chat(client: openai.OpenAI, model: str, messages: list[Any], thinking: bool = False, **more: Any) -> Any:
    reply = client.chat.completions.create(
        model=model,
        messages=messages,
        temperature=0,
        max_tokens=64,
        extra_body={"chat_template_kwargs": {"enable_thinking": thinking}},
        **more,
    )
    return reply.choices[0].message


# `reference` comes first, so that it has freed its memory before the server starts.
def test_logprobs_are_within_half_again_of_what_transformers_loses_in_bf16(
    model: str, reference: Reference, client: openai.OpenAI
) -> None:
    tokens, in_bf16, in_f32 = reference
    reply = client.completions.create(model=model, prompt=tokens, echo=True, logprobs=0, max_tokens=0)
    served = torch.tensor(reply.choices[0].logprobs.token_logprobs[1:])
    error, limit = ((found - in_f32).abs().mean().item() for found in (served, in_bf16))
    print(f"{model}: mean error {error:.4f} over {len(served)} tokens; transformers in bf16 {limit:.4f}")
    assert error < 1.5 * limit


def test_it_answers_a_question(client: openai.OpenAI, model: str) -> None:
    answer = chat(client, model, [{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in answer.content


def test_reasoning_comes_apart_from_the_answer(client: openai.OpenAI, model: str) -> None:
    if model != SMOL:
        pytest.skip("it does not reason")
    answer = chat(client, model, [{"role": "user", "content": "What is 6 times 7?"}], thinking=True)
    assert answer.reasoning_content and "<think>" not in answer.reasoning_content + (answer.content or "")


def test_a_tools_result_reaches_the_answer(client: openai.OpenAI, model: str) -> None:
    if model == OLMO:
        pytest.skip("its template has no tools")
    messages: list[Any] = [{"role": "user", "content": "What is the temperature in Oslo right now?"}]
    asked = chat(client, model, messages, tools=[WEATHER])
    [call] = asked.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_temperature", {"city": "Oslo"})
    if model == SMOL:
        # Its template leaves out `tool_calls`, and expects an earlier call as the message's text.
        written = f'{{"name": "{call.function.name}", "arguments": {call.function.arguments}}}'
        asked.content = f"<tool_call>\n{written}\n</tool_call>"
    messages += [
        asked.model_dump(exclude_none=True),
        {"role": "tool", "tool_call_id": call.id, "content": "17"},
    ]
    assert "17" in chat(client, model, messages, tools=[WEATHER]).content

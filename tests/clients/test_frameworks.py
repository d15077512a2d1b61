"""Agent frameworks and gateways, with their default settings, against the quick start's kind of model.

Its template knows no tools. Each library is told only the URL, through its usual variables.
"""

import asyncio
import importlib.util
import json
import math
import os
from pathlib import Path
from typing import Literal

import pytest
from conftest import MODEL, start

# These keep the libraries from calling their makers: for prices, for traces, and for OpenAI's vocabulary,
# of which LiteLLM ships a copy.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["TIKTOKEN_CACHE_DIR"] = str(
    Path(importlib.util.find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
)

import agents
import anthropic
import litellm
import openai
import pydantic
import pydantic_ai
from huggingface_hub import hf_hub_download
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

QUESTION = "What is the weather in Paris?"
# A model of this size was not trained to call tools, but it follows these earlier turns: a call's id, the
# question, the arguments, and the result, which is also the answer.
EXAMPLES = [
    (city.lower(), f"What is the weather in {city}?", {"city": city}, f"It is sunny in {city}.")
    for city in ("Rome", "Oslo")
]
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
TOO_LONG = [{"role": "user", "content": "word " * 2000}]


@pytest.fixture(scope="module", autouse=True)
def greedy_model(tmp_path_factory):
    """Serves the model with short, greedy answers as its own defaults, so that no client needs a setting."""
    folder = tmp_path_factory.mktemp("model")
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(hf_hub_download(MODEL, name))
    (folder / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 48}')
    flags = ["--device=cpu", "--model", str(folder), "--model-name", MODEL, "--max-model-len=1024"]
    with start("serve", *flags) as served, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"http://{served.http}/v1")
        patch.setenv("ANTHROPIC_BASE_URL", f"http://{served.http}")
        patch.setenv("OPENAI_API_KEY", "unused")
        patch.setenv("ANTHROPIC_API_KEY", "unused")
        yield


@pytest.fixture
def weather():
    """A tool, which notes the cities that it is asked about."""

    def get_weather(city: str) -> str:
        """Gives the weather in a city."""
        get_weather.cities.append(city)
        return f"It is snowing in {city}."

    get_weather.cities = []
    return get_weather


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]


def test_a_tool_loop_in_the_agents_sdk(weather):
    agent = agents.Agent("forecaster", model=f"openai/{MODEL}", tools=[agents.function_tool(weather)])
    items = []
    for id, question, arguments, result in EXAMPLES:
        items += [
            {"role": "user", "content": question},
            {
                "type": "function_call",
                "call_id": id,
                "name": "get_weather",
                "arguments": json.dumps(arguments),
            },
            {"type": "function_call_output", "call_id": id, "output": result},
            {"role": "assistant", "content": result},
        ]
    items.append({"role": "user", "content": QUESTION})

    async def run():
        whole, streamed = await agents.Runner.run(agent, items), agents.Runner.run_streamed(agent, items)
        assert [event async for event in streamed.stream_events()]
        return whole.final_output, streamed.final_output

    whole, streamed = asyncio.run(run())
    assert weather.cities == ["Paris"] * 2 and "snowing" in whole and streamed == whole


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_a_tool_loop_and_a_typed_answer_in_pydantic_ai(weather, provider):
    history = []
    for id, question, arguments, result in EXAMPLES:
        history += [
            pydantic_ai.ModelRequest.user_text_prompt(question),
            pydantic_ai.ModelResponse([pydantic_ai.ToolCallPart("get_weather", arguments, id)]),
            pydantic_ai.ModelRequest([pydantic_ai.ToolReturnPart("get_weather", result, id)]),
            pydantic_ai.ModelResponse([pydantic_ai.TextPart(result)]),
        ]
    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[weather])
    answer = agent.run_sync(QUESTION, message_history=history).output
    assert weather.cities == ["Paris"] and "snowing" in answer
    typed = pydantic_ai.Agent(f"{provider}:{MODEL}", output_type=City)
    assert typed.run_sync(CAPITAL[0]["content"]).output == City(name="Paris")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_in_anthropics_sdk(weather, stream):
    client = anthropic.Anthropic(_strict_response_validation=True)
    history = []
    for id, asked, arguments, result in EXAMPLES:
        history += [
            {"role": "user", "content": asked},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": id, "name": "get_weather", "input": arguments}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result}]},
            {"role": "assistant", "content": result},
        ]
    question = {"model": MODEL, "messages": [*history, {"role": "user", "content": QUESTION}]}
    tool = anthropic.beta_tool(weather)
    message = client.beta.messages.tool_runner(
        **question, tools=[tool], max_tokens=48, stream=stream
    ).until_done()
    assert weather.cities == ["Paris"] and "snowing" in message.content[0].text

    usage = client.messages.create(**question, max_tokens=1).usage
    assert (
        client.messages.count_tokens(**question).input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
    )
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(model=MODEL, messages=TOO_LONG, max_tokens=1)


def test_langchain():
    chat = ChatOpenAI(model=MODEL)
    assert "Paris" in chat.invoke(CAPITAL).content
    assert "".join(chunk.content for chunk in chat.stream(CAPITAL)) == chat.invoke(CAPITAL).content
    assert chat.with_structured_output(City).invoke(CAPITAL) == City(name="Paris")
    with pytest.raises(ContextOverflowError):
        chat.invoke(TOO_LONG)

    # By default it sends the token ids of OpenAI's tokenizer, so only the second form embeds the text itself.
    cat, dog = OpenAIEmbeddings(model=MODEL).embed_documents(["A cat.", "A dog."])
    assert cat != dog and math.hypot(*cat) == pytest.approx(1, abs=1e-4)
    as_text = OpenAIEmbeddings(model=MODEL, check_embedding_ctx_length=False).embed_query("A cat.")
    assert as_text == openai.OpenAI().embeddings.create(model=MODEL, input="A cat.").data[0].embedding


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(provider):
    server = {"model": f"{provider}/{MODEL}", "api_base": os.environ["OPENAI_BASE_URL"]}
    answer = litellm.completion(**server, messages=CAPITAL).choices[0].message.content
    chunks = litellm.completion(**server, messages=CAPITAL, stream=True)
    assert "Paris" in answer and "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**server, messages=TOO_LONG)
    (embedding,) = litellm.embedding(**server, input=["A cat."]).data
    assert math.hypot(*embedding["embedding"]) == pytest.approx(1, abs=1e-4)

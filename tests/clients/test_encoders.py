"""Images, embeddings and reranking on tiny models, through OpenAI's, Anthropic's and Baton's own libraries."""

import asyncio
import base64
import json
from collections.abc import Iterator
from typing import Any

import anthropic
import baton
import openai
import pytest
from conftest import FIXTURES, Served, start

PICTURE = FIXTURES / "images" / "wide.png"
BASE64 = base64.b64encode(PICTURE.read_bytes()).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"
QUESTION = "What is the story?"


@pytest.fixture(scope="module")
def fleet() -> Iterator[Served]:
    def worker(name: str) -> Any:
        return start("worker", "--device=cpu", "--kv-tokens=1024", f"--model={FIXTURES / 'models' / name}")

    with worker("idefics3") as vision, worker("bert") as embedder, worker("bert-reranker") as reranker:
        workers = [f"--worker={served.grpc}" for served in (vision, embedder, reranker)]
        with start("router", *workers) as router:
            yield router


def answer(fleet: Served, image: Any) -> tuple[str, int]:
    """The greedy answer about a picture, and the tokens of its prompt."""
    message = baton.Message(role="user", parts=[image, baton.text_part(QUESTION)])
    sampling = baton.Sampling(temperature=0)
    request = baton.GenerateRequest(model="idefics3", messages=[message], max_tokens=16, sampling=sampling)
    with baton.Client(fleet.grpc) as client:
        reply = client.call(lambda stub: stub.Complete, request)
    return reply.choices[0].text, reply.summary.prompt_tokens


@pytest.fixture(scope="module")
def wanted(fleet: Served) -> tuple[str, int]:
    return answer(fleet, baton.image_part(PICTURE))


def test_the_client_sends_a_path_bytes_or_a_url(fleet: Served, wanted: tuple[str, int]) -> None:
    assert answer(fleet, baton.image_part(PICTURE.read_bytes())) == wanted
    assert answer(fleet, baton.image_url_part(DATA_URL)) == wanted
    assert answer(fleet, baton.image_part(PICTURE.with_name("tall.png"))) != wanted
    with pytest.raises(baton.InvalidRequest, match=r"messages\[0\].parts\[0\]"):
        answer(fleet, baton.image_part(b"no picture"))


def test_openais_library_sends_an_image(fleet: Served, wanted: tuple[str, int]) -> None:
    url = f"http://{fleet.http}/v1"
    client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True)
    parts = [{"type": "image_url", "image_url": {"url": DATA_URL}}, {"type": "text", "text": QUESTION}]
    chat = client.chat.completions.create(
        model="idefics3", messages=[{"role": "user", "content": parts}], max_tokens=16, temperature=0
    )
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == wanted

    parts = [
        {"type": "input_image", "image_url": DATA_URL, "detail": "auto"},
        {"type": "input_text", "text": QUESTION},
    ]
    response = client.responses.create(
        model="idefics3", input=[{"role": "user", "content": parts}], max_output_tokens=16, temperature=0
    )
    assert (response.output_text, response.usage.input_tokens) == wanted


def test_anthropics_library_sends_an_image(fleet: Served, wanted: tuple[str, int]) -> None:
    url = f"http://{fleet.http}"
    client = anthropic.Anthropic(
        base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True
    )
    source = {"type": "base64", "media_type": "image/png", "data": BASE64}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    asked: dict[str, Any] = {"model": "idefics3", "messages": [{"role": "user", "content": blocks}]}
    message = client.messages.create(**asked, max_tokens=16, extra_body={"temperature": 0})
    assert (message.content[0].text, client.messages.count_tokens(**asked).input_tokens) == wanted


def test_both_clients_embed_and_rerank(fleet: Served) -> None:
    cases = json.loads((FIXTURES / "expected" / "bert-reranker.json").read_text())
    query, documents = cases[0]["texts"][0], [case["texts"][1] for case in cases]
    ranking = baton.RerankRequest(
        model="bert-reranker",
        query=query,
        documents=documents,
        top_n=2,
        truncate_tokens=999,
        return_documents=True,
    )
    embedding = baton.EmbedRequest(model="bert", inputs=[query])
    with baton.Client(fleet.grpc) as client:
        ranked, embedded = client.rerank(ranking), client.embed(embedding)
    best = sorted(cases, key=lambda case: case["values"], reverse=True)[:2]
    assert [result.document for result in ranked.results] == [case["texts"][1] for case in best]

    async def again() -> None:
        async with baton.AsyncClient(fleet.grpc) as client:
            assert (await client.rerank(ranking), await client.embed(embedding)) == (ranked, embedded)

    asyncio.run(again())
    client = openai.OpenAI(base_url=f"http://{fleet.http}/v1", api_key="unused", max_retries=0)
    assert (
        client.embeddings.create(model="bert", input=query).data[0].embedding == embedded.embeddings[0].values
    )

"""An adapter on a tiny model, through OpenAI's library and Baton's own client."""

import asyncio
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import baton
import openai
import pytest
from conftest import FIXTURES, Served, start

MODEL = FIXTURES / "models" / "llama"
ADAPTERS = FIXTURES / "adapters"
PROMPT = [40, 41, 42]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The model with one bit of one weight changed."""
    folder = Path(shutil.copytree(MODEL, tmp_path_factory.mktemp("run") / "step-1"))
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    return folder


@pytest.fixture(scope="module")
def tuned(checkpoint: Path) -> Iterator[Served]:
    flags = [f"--model={MODEL}", "--model-name=base", f"--adapter=tuned={ADAPTERS / 'lora-llama'}"]
    sources = [f"--allow-source={folder}" for folder in (ADAPTERS, checkpoint)]
    with start("serve", "--device=cpu", *flags, *sources) as served:
        yield served


def test_openais_library_names_an_adapter_pins_it_and_scores_its_rollout(tuned: Served) -> None:
    client = openai.OpenAI(base_url=f"http://{tuned.http}/v1", api_key="unused", max_retries=0)
    base, adapter = (model.to_dict() for model in client.models.list())
    assert (base["id"], adapter["id"], adapter["parent"]) == ("base", "tuned", "base")

    processed = {"logprobs_mode": "processed_logprobs", "top_k": 20}
    settings: dict[str, Any] = {"model": "tuned", "temperature": 0.7, "seed": 1}
    raw = client.completions.with_raw_response.create(
        **settings, prompt=PROMPT, max_tokens=8, extra_body=processed | {"return_token_ids": True}
    )
    revision, rollout = raw.headers["baton-revision"], raw.parse()
    assert (rollout.model, rollout.revision, adapter["revision"]) == ("tuned", revision, revision)

    scored = client.completions.create(
        **settings,
        prompt=PROMPT + rollout.choices[0].token_ids,
        max_tokens=0,
        echo=True,
        extra_body=processed,
        extra_headers={"baton-revision": revision},
    )
    assert (
        scored.choices[0].logprobs.token_logprobs[len(PROMPT) :] == rollout.choices[0].logprobs.token_logprobs
    )
    of_base = client.completions.create(model="base", prompt=PROMPT, max_tokens=1)
    assert of_base.system_fingerprint != rollout.system_fingerprint
    with pytest.raises(openai.NotFoundError) as refusal:
        client.completions.create(model="base", prompt=PROMPT, extra_body={"revision": revision})
    assert refusal.value.code == "revision_not_found"


def test_the_client_adds_scores_and_removes_an_adapter(tuned: Served) -> None:
    sampling = baton.Sampling(temperature=1.3, top_p=0.9, seed=1)
    shared: dict[str, Any] = {"model": "added", "sampling": sampling, "processed_logprobs": True}
    with baton.Client(tuned.grpc) as client:
        with pytest.raises(baton.BadSource):
            client.add_adapter("added", str(MODEL))
        revision = client.add_adapter("added", str(ADAPTERS / "lora-llama+rs")).revision
        request = baton.GenerateRequest(**shared, revision=revision, prompt_token_ids=PROMPT, max_tokens=8)
        (choice,) = client.call(lambda stub: stub.Complete, request).choices
        tokens = [*PROMPT, *choice.token_ids]
        scores = client.score(
            baton.ScoreRequest(**shared, prompt_token_ids=tokens, first_position=len(PROMPT))
        )
        assert [score.token for score in scores[:-1]] == list(choice.logprobs)
        client.remove_adapter("added")
        with pytest.raises(baton.NotFound):
            client.call(lambda stub: stub.Complete, request)


def test_the_asyncio_client_updates_the_weights(tuned: Served, checkpoint: Path) -> None:
    async def update() -> None:
        async with baton.AsyncClient(tuned.grpc) as client:
            (before,) = (await client.list_workers()).workers
            revision = (await client.update_weights(str(checkpoint))).revision
            added = await client.add_adapter("late", str(ADAPTERS / "lora-llama"))
            scores = await client.score(baton.ScoreRequest(model="late", prompt_token_ids=PROMPT))
            assert revision != before.revision and added.revision.startswith(f"{revision}+")
            assert {score.revision for score in scores} == {added.revision}
            await client.remove_adapter("late")

    asyncio.run(update())

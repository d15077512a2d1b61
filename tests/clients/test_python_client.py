"""Baton's own Python client, blocking and with asyncio, across routers that die and freeze."""

import asyncio
import signal
import threading
from contextlib import ExitStack

import baton
import grpc
import pytest
from baton.v1.inference_pb2 import TokenizeRequest
from baton.v1.inference_pb2_grpc import InferenceStub
from conftest import FIXTURES, start

REQUEST = baton.GenerateRequest(
    prompt="Once", n=2, max_tokens=1000, ignore_eos=True, top_logprobs=5, sampling=baton.Sampling(seed=7)
)


@pytest.fixture(scope="module")
def worker():
    with start("worker", "--device=cpu", "--model", str(FIXTURES / "models" / "llama")) as worker:
        yield worker


@pytest.fixture
def router(worker):
    """Starts a router over the worker, with these flags."""
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(start("router", "--worker", worker.grpc, *flags))


def blocking(routers, request, on_event=lambda _: None, timeout=None, **options):
    with baton.Client([router.grpc for router in routers], **options) as client:
        return [on_event(event) or event for event in client.generate(request, timeout=timeout)]


def with_asyncio(routers, request, on_event=lambda _: None, timeout=None, **options):
    async def collect():
        async with baton.AsyncClient([router.grpc for router in routers], **options) as client:
            return [on_event(event) or event async for event in client.generate(request, timeout=timeout)]

    return asyncio.run(collect())


def outcome(events):
    """All of a stream that does not depend on how its tokens were grouped."""
    kinds = [type(event) for event in events if not isinstance(event, baton.Delta)]
    deltas = [[e for e in events if isinstance(e, baton.Delta) and e.choice == choice] for choice in range(2)]
    choices = [("".join(d.text for d in own), [score for d in own for score in d.logprobs]) for own in deltas]
    return kinds, choices, sorted((e.choice, e.logprob) for e in events if isinstance(e, baton.Finished))


@pytest.mark.parametrize("generate", [blocking, with_asyncio])
def test_one_call_gives_one_stream_across_a_frozen_and_a_dead_router(router, generate):
    freezing, dying, last = router(), router(), router()
    expected = outcome(generate([last], REQUEST))
    assert expected[0] == [baton.Started, baton.Finished, baton.Finished, baton.Summary]
    assert [len(scores) for _, scores in expected[1]] == [1000, 1000]

    def break_routers(event):
        if isinstance(event, baton.Delta) and dying.process.poll() is None:
            freezing.process.send_signal(signal.SIGSTOP)
            dying.process.kill()

    assert outcome(generate([freezing, dying, last], REQUEST, break_routers, keepalive=1)) == expected
    with pytest.raises(baton.DeadlineExceeded):
        generate([dying, freezing], REQUEST, timeout=0.5)
    with pytest.raises(baton.Unreachable):
        generate([dying], REQUEST, patience=0.2)


@pytest.mark.parametrize("generate", [blocking, with_asyncio])
def test_errors_are_typed_and_a_quota_is_waited_out(router, generate, tmp_path):
    keys, config = tmp_path / "keys.toml", tmp_path / "baton.toml"
    keys.write_text('[[key]]\nkey = "night-night-night"\ntenant = "night"')
    config.write_text("[tenants.night]\nmax-concurrent = 1")
    routers, key = [router("--api-keys-file", str(keys), "--config", str(config))], "night-night-night"
    short = baton.GenerateRequest(prompt="Hi", max_tokens=1)
    for request, api_key, error in [
        (short, "wrong-wrong-wrong", baton.Unauthenticated),
        (baton.GenerateRequest(prompt="Hi", n=0), key, baton.InvalidRequest),
        (baton.GenerateRequest(prompt_token_ids=[5] * 5000), key, baton.ContextTooLong),
        (baton.GenerateRequest(prompt="Hi", model="other"), key, baton.NotFound),
        (baton.GenerateRequest(prompt="Hi", revision="other"), key, baton.RevisionNotFound),
    ]:
        with pytest.raises(error):
            generate(routers, request, api_key=api_key)

    with baton.Client(routers[0].grpc, api_key=key) as client:
        assert client.call(lambda stub: stub.Tokenize, TokenizeRequest(prompt="Hi")).text == "Hi"
        running = client.generate(baton.GenerateRequest(prompt="Once", n=8, max_tokens=4000, ignore_eos=True))
        next(running)
        with pytest.raises(baton.QuotaExceeded) as refusal:
            generate(routers, short, api_key=key, retry_refusals=False)
        assert refusal.value.retry_after > 0
        threading.Timer(0.3, running.close).start()
        assert isinstance(generate(routers, short, api_key=key)[-1], baton.Summary)


def test_the_manuals_examples_run(router, tmp_path, capsys):
    manual = (FIXTURES.parents[1] / "docs" / "clients.md").read_text()
    program, service_config = (manual.split(f"```{kind}\n")[1].split("```")[0] for kind in ("python", "json"))
    config = tmp_path / "baton.toml"
    config.write_text("[default-tenant]\nmax-concurrent = 1")
    address = router("--config", str(config)).grpc
    exec(program.replace("localhost:50051", address), {})  # noqa: S102
    assert capsys.readouterr().out

    # With no library of Baton's, the second call is refused until the first has been cancelled.
    with grpc.insecure_channel(address, [("grpc.service_config", service_config)]) as channel:
        stub = InferenceStub(channel)
        running = stub.Generate(baton.GenerateRequest(prompt="Once", n=8, max_tokens=4000, ignore_eos=True))
        next(running)
        threading.Timer(0.1, running.cancel).start()
        assert stub.Complete(baton.GenerateRequest(prompt="Hi", max_tokens=1)).summary.completion_tokens == 1


def test_an_asyncio_call_with_one_reply_goes_to_the_next_router(router):
    dead, live = router(), router()
    dead.process.kill()

    async def tokenize():
        async with baton.AsyncClient([dead.grpc, live.grpc]) as client:
            return await client.call(lambda stub: stub.Tokenize, TokenizeRequest(prompt="Hi"))

    assert asyncio.run(tokenize()).text == "Hi"

"""What oversized and merely large requests cost."""

import json
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from fleet import SMALL, Fleet, api, fleet, fresh

MIB = 1 << 20
ROUTER_MEMORY = 512 * MIB
SENTENCE = "The quick brown fox jumps over the lazy dog, 1234 times. "

Fields = dict[str, Any]


def prose(size: int) -> str:
    return (SENTENCE * (size // len(SENTENCE) + 1))[:size]


def turns(count: int, content: str) -> list[Fields]:
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index in range(count)]


def schema(properties: int) -> str:
    fields = {f"field_{index}": {"type": "string", "maxLength": 9} for index in range(properties)}
    return json.dumps({"type": "object", "properties": fields, "required": list(fields)})


def asking(**fields: Any) -> Fields:
    return {"messages": turns(1, "Hi"), "max_tokens": 1, **fields}


def oversized() -> dict[str, Fields]:
    deep = '{"type": "array", "items": ' * 5000 + "{}" + "}" * 5000
    return {
        "a 9 MiB message": {"prompt": prose(9 * MIB)},
        "7 MiB of prose": {"prompt": prose(7 * MIB)},
        "250 KiB of prose": {"prompt": prose(250 << 10)},
        "1 MiB with no spaces": {"prompt": "x" * MIB},
        "a 7 MiB chat message": {"messages": turns(1, prose(7 * MIB))},
        "16,000 messages of 400 bytes": {"messages": turns(16_000, prose(400))},
        "20,000 messages": {"messages": turns(20_000, "Hi")},
        "a million empty messages": {"messages": [{}] * 1_000_000},
        "4 million token ids": {"prompt_token_ids": [7] * 4_000_000},
        "10,000 tools": asking(chat={"tools": [{"name": f"t{i}"} for i in range(10_000)]}),
        "50,000 stop strings": asking(stop=["stop"] * 50_000),
        "500,000 bias entries": asking(sampling={"logit_bias": dict.fromkeys(range(500_000), 1)}),
        "n of a million": asking(n=1_000_000),
        "a 5 MiB schema": asking(constraint={"json_schema": schema(100_000)}),
        "a schema 5,000 deep": asking(constraint={"json_schema": deep}),
    }


# For each kind of input: the call, a usual size, and the request of a given size.
GROWING: dict[str, tuple[str, int, Callable[[int], Fields]]] = {
    "bytes of prose": ("Tokenize", 100_000, lambda size: {"prompt": prose(size)}),
    "bytes with no spaces": ("Tokenize", 100_000, lambda size: {"prompt": "ab" * (size // 2)}),
    "messages": ("Tokenize", 500, lambda size: {"messages": turns(size, prose(100))}),
    "stop strings": ("Complete", 6, lambda size: asking(stop=[f"{i}{prose(1000)}" for i in range(size)])),
    "bias entries": (
        "Complete",
        1600,
        lambda size: asking(sampling={"logit_bias": dict.fromkeys(range(size), 1)}),
    ),
    "choices": ("Complete", 12, lambda size: asking(n=size)),
    "schema properties": ("Complete", 300, lambda size: asking(constraint={"json_schema": schema(size)})),
}


@contextmanager
def capped_fleet(model: str = SMALL, *flags: str) -> Iterator[Fleet]:
    with fleet(model, "--threads=1", *flags) as run:
        resource.prlimit(run.router.child.pid, resource.RLIMIT_DATA, (ROUTER_MEMORY, ROUTER_MEMORY))
        # The first grammar indexes the vocabulary.
        run.generate(asking(constraint={"regex": "a"}))
        yield run


def encode(call: str, fields: Fields) -> bytes:
    return (api.TokenizeRequest if call == "Tokenize" else api.GenerateRequest)(**fields).SerializeToString()


def send(run: Fleet, call: str, request: bytes) -> tuple[float, float, str]:
    """The milliseconds that a call takes, the megabytes that it adds at its peak, and its error."""
    processes, error = [run.router, *run.workers], ""
    before, began = sum(process.reset_peak() for process in processes), time.perf_counter()
    method: Any = run.channel.unary_unary(f"/baton.v1.Inference/{call}")
    try:
        method(request)
    except grpc.RpcError as refusal:
        error = f"{refusal.code().name}: {refusal.details()}"
    elapsed = time.perf_counter() - began
    return elapsed * 1e3, sum(process.megabytes("VmHWM") for process in processes) - before, error


def refusals() -> None:
    """The time to refuse requests past each limit, with the router's memory capped at 512 MiB."""
    with capped_fleet() as run:
        for name, fields in oversized().items():
            request = encode("Complete", fields)
            times, megabytes, errors = zip(*(send(run, "Complete", request) for _ in range(5)))
            assert all(errors), f"{name} was served"
            print(f"{name}: {statistics.median(times):.0f} ms, {max(megabytes):.0f} MB; {errors[0][:150]}")
        print(f"then a small request has {len(run.generate(fresh(4, 4)).tokens)} tokens")


def growth() -> None:
    """The time and memory of each kind of input, at a usual size and at ten times that."""
    for name, (call, usual, make) in GROWING.items():
        with capped_fleet() as run:
            for size in (usual, 10 * usual):
                # Each request has its own size, so that no cache helps.
                requests = [encode(call, make(size + extra)) for extra in range(3)]
                times, megabytes, errors = zip(*(send(run, call, request) for request in requests))
                assert not any(errors), errors
                print(f"{size} {name}: {statistics.median(times):.0f} ms, {max(megabytes):.0f} MB")


SCENARIOS = [refusals, growth]

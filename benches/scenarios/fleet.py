"""Starts Baton's processes on loopback, and times streams through them."""

import ctypes
import os
import random
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import grpc
from baton.v1 import admin_pb2 as admin
from baton.v1 import admin_pb2_grpc as admin_services
from baton.v1 import inference_pb2 as api
from baton.v1 import inference_pb2_grpc as api_services

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("BINARY", str(ROOT / "target/release/baton"))
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))

T = TypeVar("T")
_random = random.Random(0)


class Process:
    """A router or a worker. The constructor returns once it is ready."""

    def __init__(self, stack: ExitStack, *arguments: str) -> None:
        free = "127.0.0.1:0"
        environment = {**os.environ, "RUST_LOG": "error", "BATON_LISTEN": free, "BATON_HTTP_LISTEN": free}
        # Greedy output from random prompts loops, so only a scenario that asks for drafts gets them.
        environment["BATON_SPECULATE"] = "off"
        self.child = subprocess.Popen(
            [BINARY, *arguments], stdout=subprocess.PIPE, text=True, env=environment
        )
        stack.callback(self.kill)
        self.address = self.http = ""
        for line in map(str.strip, self.child.stdout or []):
            if line == "ready":
                return
            if line.startswith("listening on "):
                self.address = line.split()[-1]
            if line.startswith("HTTP on "):
                self.http = line.split()[-1]
        raise RuntimeError(f"baton {' '.join(arguments)} did not start")

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def cpu_seconds(self) -> float:
        # The process's own clock, since a sum over its threads loses those that have ended.
        clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(self.child.pid, ctypes.byref(clock))
        return time.clock_gettime(clock.value)

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6

    def reset_peak(self) -> float:
        """Resets the peak of resident memory (`VmHWM`) to the present size, and returns that in megabytes."""
        Path(f"/proc/{self.child.pid}/clear_refs").write_text("5")
        return self.megabytes()

    def metric(self, name: str, label: str = "") -> float:
        with urllib.request.urlopen(f"http://{self.http}/metrics") as page:
            samples = (line.split() for line in page.read().decode().splitlines() if label in line)
            return next(float(sample[-1]) for sample in samples if sample[0].split("{")[0] == name)


@dataclass
class Stream:
    """One generation, with the time at which each token came."""

    sent: float = field(default_factory=time.perf_counter)
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    text: str = ""
    started: Any = None
    summary: Any = None

    def first_token_seconds(self) -> float:
        return self.times[0] - self.sent

    def decode_rate(self) -> float:
        return (len(self.times) - 1) / (self.times[-1] - self.times[0])


class Fleet:
    """A router over `count` workers with the same flags."""

    def __init__(
        self, stack: ExitStack, flags: Iterable[str], count: int, router_flags: Iterable[str]
    ) -> None:
        self.workers = [Process(stack, "worker", *flags) for _ in range(count)]
        addresses = [f"--worker={worker.address}" for worker in self.workers]
        self.router = Process(stack, "router", *addresses, *router_flags)
        self.channel = stack.enter_context(
            grpc.insecure_channel(self.router.address, [("grpc.max_receive_message_length", -1)])
        )
        self.inference = api_services.InferenceStub(self.channel)
        self.admin = admin_services.AdminStub(self.channel)
        wait_until(lambda: sum(worker.state == admin.WORKER_STATE_READY for worker in self.status()) == count)

    def status(self) -> list[Any]:
        return list(self.admin.ListWorkers(admin.ListWorkersRequest()).workers)

    def generate(self, request: dict[str, Any], stream: Stream | None = None) -> Stream:
        stream = stream or Stream()
        for event in self.inference.Generate(api.GenerateRequest(**request)):
            stream.tokens += event.delta.token_ids
            stream.times += [time.perf_counter()] * len(event.delta.token_ids)
            stream.text += event.delta.text
            if (kind := event.WhichOneof("event")) in ("started", "summary"):
                setattr(stream, kind, getattr(event, kind))
        return stream

    def throughput(self, requests: list[dict[str, Any]]) -> float:
        """Output tokens per second, with all requests sent at once."""
        began = time.perf_counter()
        tokens = sum(len(stream.tokens) for stream in together(self.generate, requests))
        return tokens / (time.perf_counter() - began)


@contextmanager
def fleet(model: str, *flags: str, count: int = 1, router: Iterable[str] = ()) -> Iterator[Fleet]:
    with ExitStack() as stack:
        yield Fleet(stack, [f"--model={model}", *flags], count, router)


@contextmanager
def background(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads for streams that nobody waits for. They fail when their fleet is stopped."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def together(work: Callable[[dict[str, Any]], T], requests: list[dict[str, Any]]) -> list[T]:
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(work, requests))


def wait_until(condition: Callable[[], bool], pause: float = 0.01) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("a condition never came true")
        time.sleep(pause)


def fresh(prompt: int, output: int, **fields: Any) -> dict[str, Any]:
    """A greedy request of exactly these lengths, which no cache helps."""
    ids = _random.choices(range(100, 40000), k=prompt)
    return {
        "prompt_token_ids": ids,
        "max_tokens": output,
        "ignore_eos": True,
        "sampling": {"temperature": 0},
        **fields,
    }


def chat(content: str, output: int, **fields: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": output, "sampling": {"temperature": 0}, **fields}

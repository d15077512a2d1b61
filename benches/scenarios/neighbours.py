"""What legal requests that are at several limits at once do to a stream beside them."""

import http.client
import json
import os
import re
import socket
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
import h2.connection
import h2.events
from fleet import SMALL, Fleet, api, api_services, background, fresh, wait_until
from limits import GROWING, Fields, capped_fleet, encode, oversized, prose

MOST_GAP_MS = 250
MOST_GROWTH_MB = 300
UPLOAD_BYTES = 8_000_000
# A hog puts this word into an outcome if it has missed a time limit of its own.
LATE = "LATE"

# With so small a model, a step of 128 choices is short, and a gap shows what the rest of a request costs.
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "vocab_size": 49152,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}

# A hog is a caller that takes as much as the limits allow. It makes its calls, and returns the outcome of each.
Hog = Callable[[Fleet], list[str]]


@contextmanager
def tiny_model() -> Iterator[str]:
    """A folder for `--random-weights`, with a real tokenizer, since grammars cost by the vocabulary."""
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(TINY))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            urllib.request.urlretrieve(f"{hub}/{SMALL}/resolve/main/{name}", Path(folder, name))
        yield folder


def call(run: Fleet, method: str, request: bytes) -> str:
    stream: Any = run.channel.unary_stream(f"/baton.v1.Inference/{method}")
    try:
        for _ in stream(request):
            pass
    except grpc.RpcError as error:
        return str(error.code().name)
    return "OK"


def at_once(method: str, requests: list[Fields]) -> Hog:
    encoded = [encode(method, request) for request in requests]

    def hog(run: Fleet) -> list[str]:
        with ThreadPoolExecutor(len(encoded)) as pool:
            return list(pool.map(lambda request: call(run, method, request), encoded))

    return hog


def completions(body: Fields, count: int = 1) -> Hog:
    encoded = json.dumps(body).encode()

    def post(run: Fleet) -> str:
        connection = http.client.HTTPConnection(run.router.http)
        # The router closes a connection whose upload it refuses, and its answer may be lost with that.
        with suppress(ConnectionError):
            connection.request("POST", "/v1/completions", encoded)
            response = connection.getresponse()
            while response.read(1 << 20):
                pass
            return str(response.status)
        return "closed"

    def hog(run: Fleet) -> list[str]:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(post, [run] * count))

    return hog


def connect(stack: ExitStack, address: str) -> socket.socket:
    host, port = address.rsplit(":", 1)
    return stack.enter_context(socket.create_connection((host, int(port))))


def unfinished_http(run: Fleet, stack: ExitStack) -> bool:
    """Sends all of a request but its last byte, unless the router refuses it first."""
    connection = connect(stack, run.router.http)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: baton\r\ncontent-length: {UPLOAD_BYTES + 1}\r\n\r\n"
    with suppress(ConnectionError):
        connection.sendall(head.encode())
        connection.sendall(bytes(UPLOAD_BYTES))
        return True
    return False


def send_grpc(run: Fleet, stack: ExitStack, method: str, message: bytes, missing: int = 0) -> bool:
    """Sends over HTTP/2, since gRPC's own library sends and reads only whole messages.

    With nothing `missing`, it waits for the reply to begin. It says whether that has happened.
    """
    connection, protocol = connect(stack, run.router.address), h2.connection.H2Connection()
    protocol.initiate_connection()
    head = {
        ":method": "POST",
        ":scheme": "http",
        ":authority": "baton",
        ":path": f"/baton.v1.Inference/{method}",
    }
    protocol.send_headers(1, [*head.items(), ("content-type", "application/grpc")])
    left = memoryview(b"\0" + (len(message) + missing).to_bytes(4, "big") + message)
    while left or not missing:
        if size := min(len(left), protocol.local_flow_control_window(1), protocol.max_outbound_frame_size):
            protocol.send_data(1, bytes(left[:size]), end_stream=size == len(left) and not missing)
            left = left[size:]
        connection.sendall(protocol.data_to_send())
        events = [] if size else protocol.receive_data(connection.recv(1 << 16))
        if any(isinstance(event, h2.events.ResponseReceived) for event in events):
            return True
    return False


def unfinished_grpc(run: Fleet, stack: ExitStack) -> bool:
    return not send_grpc(run, stack, "Generate", bytes(UPLOAD_BYTES), missing=1)


def uploads(send: Callable[[Fleet, ExitStack], bool]) -> Hog:
    def hog(run: Fleet) -> list[str]:
        with ExitStack() as stack:
            ends = ["held" if send(run, stack) else "refused" for _ in range(100)]
            time.sleep(1)
            return ends

    return hog


def unread_replies(run: Fleet) -> list[str]:
    long_token = run.inference.Tokenize(api.TokenizeRequest(prompt="=" * 64)).token_ids[0]
    request = api.DetokenizeRequest(token_ids=[long_token] * 100_000).SerializeToString()
    with ExitStack() as stack:
        for _ in range(100):
            send_grpc(run, stack, "Detokenize", request)
        return [f"{run.router.metric('baton_router_caller_memory_bytes') / 1e6:.0f} MB held"]


def slow_grammars(run: Fleet) -> list[str]:
    """Sends costly grammars, and also fails if they hold up the grammar of an interactive request."""
    schemas = [{"json_schema": slow_schema(index)} for index in range(40)]
    hog = at_once("Generate", [fresh(4, 1, constraint=one, priority="PRIORITY_BATCH") for one in schemas])
    with ThreadPoolExecutor(1) as pool:
        ends = pool.submit(hog, run)
        time.sleep(1)
        urgent = run.generate(fresh(4, 1, constraint={"regex": "[a-c]+"}, priority="PRIORITY_INTERACTIVE"))
        milliseconds = urgent.first_token_seconds() * 1e3
        verdict = "in time" if milliseconds < MOST_GAP_MS else LATE
        return [*ends.result(), f"an interactive grammar {verdict} ({milliseconds:.0f} ms)"]


def slow_schema(index: int) -> str:
    def kind(field: int) -> Fields:
        kinds: list[Fields] = [
            {"type": "string", "maxLength": 1 + field % 50},
            {"type": "integer", "minimum": -field, "maximum": 1000 * index + 37 * field},
            {"enum": [f"a{field}", f"b{field}"]},
            {"type": "string", "format": "date-time"},
        ]
        return kinds[field % len(kinds)]

    fields = {f"{index}_{field}": kind(field) for field in range(2000)}
    return json.dumps({"type": "object", "properties": fields, "required": list(fields)})


def one_limit_each() -> Hog:
    """Each request of `refusals`, and the largest texts and schema of `growth`, in turn."""
    requests = [("Complete", encode("Complete", fields)) for fields in oversized().values()]
    for name, (method, usual, make) in GROWING.items():
        if method == "Tokenize" or name == "schema properties":
            requests.append((method, encode(method, make(10 * usual))))
    return lambda run: [call(run, method, request) for method, request in requests]


def rest(_: Fleet) -> list[str]:
    time.sleep(1)
    return []


def hogs() -> dict[str, Hog]:
    def wide(output: int, **fields: object) -> Fields:
        return fresh(4, output, n=128, sampling={"seed": 1, "temperature": 1}, ignore_eos=False, **fields)

    lark = "start: s\ns: s s | s s s | s s s s | /./"
    schema = json.dumps({"type": "object", "properties": {"city": {"type": "string"}}})
    tools = [{"name": f"tool_{index}", "parameters": schema} for index in range(512)]
    stops = [f"{index:02}{prose(1022)}" for index in range(64)]
    echo = {"echo": True, "max_tokens": 0, "n": 128}
    return {
        "n: 128, an ambiguous Lark grammar": at_once("Generate", [wide(60, constraint={"lark": lark})]),
        "n: 128, a regex of many states": at_once(
            "Generate", [wide(60, constraint={"regex": "[a-z ]*[a-m][a-z ]{24}"})]
        ),
        "20 × n: 128, 512 required tools": at_once(
            "Generate", [wide(8, chat={"tools": tools, "tool_choice": "TOOL_CHOICE_REQUIRED"})] * 20
        ),
        "n: 128, 8,000 echoed ids, 20 log-probs": completions(
            {"prompt": [1000] * 8000, "logprobs": 20, **echo}
        ),
        "n: 128, an echoed text of 1.9 MB": completions({"prompt": prose(1_900_000), **echo}),
        "20 × n: 128, 64 stops of 1 KiB": at_once("Generate", [wide(8, stop=stops)] * 20),
        "100 unfinished HTTP uploads of 8 MB": uploads(unfinished_http),
        "100 unfinished gRPC uploads of 8 MB": uploads(unfinished_grpc),
        "20 × Tokenize of 2 MB": at_once("Tokenize", [{"prompt": "a1 " * 666_666}] * 20),
        "40 slow batch-class grammars": slow_grammars,
        "20 × 128 prompts, 60 stops of 1 KiB": completions({"prompt": ["a"] * 128, "stop": stops[:60]}, 20),
        "20 × a million JSON values": completions({"prompt": [1] * 1_000_000}, 20),
        "n: 128, 20 log-probs, in one reply": completions(
            {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 250, "ignore_eos": True}
        ),
        "100 replies that are not read": unread_replies,
        "requests past or near one limit": one_limit_each(),
    }


class Bystander:
    """Streams one long generation after another, and checks the router's health. It raises if either fails."""

    def __init__(self, run: Fleet) -> None:
        self.run = run
        self.stop = threading.Event()
        # Without this option, this channel would share the hogs' connection.
        self.channel = grpc.insecure_channel(run.router.address, [("grpc.use_local_subchannel_pool", 1)])
        self.gaps: list[float] = []
        self.health_times: list[float] = []

    def stream(self) -> None:
        while not self.stop.is_set():
            events = api_services.InferenceStub(self.channel).Generate(api.GenerateRequest(**fresh(4, 8000)))
            last = None
            for _ in (event for event in events if event.delta.token_ids):
                now = time.perf_counter()
                self.gaps.append(now - (last or now))
                last = now
                if self.stop.is_set():
                    events.cancel()
                    return

    def check_health(self) -> None:
        while not self.stop.wait(0.05):
            began = time.perf_counter()
            urllib.request.urlopen(f"http://{self.run.router.http}/healthz").close()
            self.health_times.append(time.perf_counter() - began)

    def beside(self, hog: Hog) -> list[str]:
        with self.channel, background(2) as pool:
            tasks = [pool.submit(self.stream), pool.submit(self.check_health)]
            try:
                wait_until(
                    lambda: bool(self.gaps and self.health_times) or any(task.done() for task in tasks)
                )
                ends = hog(self.run)
            finally:
                self.stop.set()
            for task in tasks:
                task.result()
        return ends


def measure(model: str, name: str, hog: Hog) -> bool:
    """Prints one row, and says whether it is within the bounds."""
    with capped_fleet(model, "--random-weights", "--tool-format=hermes", "--kv-tokens=131072") as run:
        processes = [run.router, *run.workers]
        bystander = Bystander(run)
        before = [process.reset_peak() for process in processes]
        ends = bystander.beside(hog)
        growths = [process.megabytes("VmHWM") - start for process, start in zip(processes, before)]
    gap, health = max(bystander.gaps) * 1e3, max(bystander.health_times) * 1e3
    is_late = max(gap, health) >= MOST_GAP_MS or any(LATE in end for end in ends)
    is_within = not is_late and max(growths) < MOST_GROWTH_MB
    counts = [end if count == 1 else f"{count} × {end}" for end, count in Counter(ends).items()]
    figures = [f"gap {gap:.0f} ms", f"/healthz {health:.0f} ms"]
    figures += [f"{process} +{growth:.0f} MB" for process, growth in zip(("router", "worker"), growths)]
    print(f"{'ok  ' if is_within else 'MISS'} {name}: {', '.join(figures + counts)}", flush=True)
    return is_within


def neighbours() -> None:
    """One stream's longest gap and each process's growth, beside each kind of hog. ONLY is a regex of hogs."""
    rows: dict[str, Hog] = {"alone": rest, **hogs()}
    chosen = {name: hog for name, hog in rows.items() if re.search(os.environ.get("ONLY", ""), name)}
    with tiny_model() as model:
        misses = [name for name, hog in chosen.items() if not measure(model, name, hog)]
    if misses:
        sys.exit(f"past {MOST_GAP_MS} ms or {MOST_GROWTH_MB} MB: {'; '.join(misses)}")


SCENARIOS = [neighbours]

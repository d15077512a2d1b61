"""Twice the load that a fleet can take, while its processes are killed."""

import os
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import baton
import grpc
from fleet import SMALL, Fleet, Process, admin, api, api_services, background, chat, wait_until

MINUTES = float(os.environ.get("MINUTES", "20"))
SECONDS_BETWEEN_KILLS = 20
KILLS_BETWEEN_ROUTER_RESTARTS = 6
CALM_SECONDS = 60
WORKER = [f"--model={SMALL}", "--threads=1", "--kv-tokens=2048", "--speculate=ngram"]
# Small enough that both tiers keep evicting.
TIERS = ["--kv-host-tokens=1024", "--kv-disk-tokens=4096"]
# A connection of its own, with a window that a few events fill.
NARROW = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 64),
]

PERSON = '{"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}'
FEATURES: list[tuple[dict[str, Any], dict[str, Any]]] = [
    ({"temperature": 0}, {}),
    ({"top_p": 0.9, "top_k": 40}, {"top_logprobs": 3}),
    ({"repetition_penalty": 1.2, "frequency_penalty": 0.3}, {"stop": ["\n\n", " which"]}),
    ({"dry": {"multiplier": 0.8}, "lz_penalty": 0.2, "adaptive": True}, {"min_tokens": 16}),
    ({"min_p": 0.05, "logit_bias": {260: -5}}, {"n": 2}),
    ({}, {"constraint": {"json_schema": PERSON}}),
    ({}, {"constraint": {"regex": r"([A-Z][a-z]+( [a-z]+){3,9}\. ){4}"}}),
]
TOPICS = ["a lighthouse keeper", "a chess player", "the first pilot", "a baker in Paris", "a deep-sea diver"]

Output = list[tuple[int, int, float]]


@dataclass
class Case:
    request: Any
    # What the request gave on a quiet fleet.
    output: Output
    texts: dict[int, str]


def collect(routers: list[str], request: Any, times: list[float]) -> tuple[Case, Any]:
    """Runs a request to its Summary, noting when each token came."""
    case = Case(request, [], {})
    with baton.Client(routers, retry_refusals=False) as client:
        for event in client.generate(request):
            if isinstance(event, baton.Summary):
                case.output.sort(key=lambda token: token[0])
                return case, event
            if isinstance(event, baton.Delta):
                logprobs = [entry.logprob for entry in event.logprobs] or [0.0] * len(event.token_ids)
                case.output += [(event.choice, *token) for token in zip(event.token_ids, logprobs)]
                case.texts[event.choice] = case.texts.get(event.choice, "") + event.text
                times += [time.monotonic()] * len(event.token_ids)
    raise AssertionError("a stream ended with no Summary")


def catalogue(router: str) -> list[Case]:
    requests = (
        chat(f"Describe {topic}.", 48, sampling={"temperature": 0.8, "seed": seed, **sampling}, **fields)
        for seed, topic in enumerate(TOPICS)
        for sampling, fields in FEATURES
    )
    return [collect([router], api.GenerateRequest(**request), [])[0] for request in requests]


class Callers:
    """Sends the cases in every class, and keeps count of what becomes of them."""

    def __init__(self, routers: list[str]) -> None:
        self.routers, self.cases = routers, catalogue(routers[0])
        self.random, self.lock = random.Random(0), threading.Lock()
        self.outcomes: Counter[str] = Counter()
        # The arrival time of each token, over the streams that were complete and correct.
        self.good_times: list[float] = []

    def count(self, outcome: str, times: int = 1) -> None:
        with self.lock:
            self.outcomes[outcome] += times

    def goodput(self, start: float, end: float) -> float:
        return sum(start <= moment < end for moment in self.good_times) / (end - start)

    def call(self) -> None:
        case, routers = self.random.choice(self.cases), self.random.sample(self.routers, 2)
        request = api.GenerateRequest()
        request.CopyFrom(case.request)
        request.priority = self.random.choice([api.PRIORITY_BATCH, api.PRIORITY_INTERACTIVE, *[0] * 6])
        # Half of the requests miss the cache.
        request.cache_salt = self.random.choice(["", str(self.random.random())])
        times: list[float] = []
        try:
            if (kind := self.random.random()) < 0.1:
                return self.misbehave(routers[0], request, reads=kind < 0.06)
            got, summary = collect(routers, request, times)
        except baton.BatonError as error:
            refused = isinstance(error, baton.Overloaded) and not times
            return self.count("refused" if refused else f"LOST: {error}")
        if (got.output, got.texts) != (case.output, case.texts):
            return self.count("WRONG")
        self.count("whole")
        self.count("hand-offs", summary.handoffs)
        self.good_times.extend(times)

    def misbehave(self, router: str, request: Any, reads: bool) -> None:
        channel = grpc.insecure_channel(router, NARROW)
        events = api_services.InferenceStub(channel).Generate(request)
        self.count("vanished" if reads else "never read")
        if not reads:
            # Dropping the call would cancel it.
            threading.Timer(30, lambda _call: channel.close(), [events]).start()
            return
        with closing(channel), suppress(grpc.RpcError):
            list(islice(events, self.random.randrange(1, 12)))

    def saturate(self, seconds: float) -> tuple[float, float]:
        """The requests and good tokens a second, from just enough callers to keep the workers full."""
        start = time.monotonic() + 10
        end, ended = start + seconds, []

        def keep_calling() -> None:
            while time.monotonic() < end:
                self.call()
                ended.append(time.monotonic())

        with ThreadPoolExecutor(48) as pool:
            for done in [pool.submit(keep_calling) for _ in range(48)]:
                done.result()
        return sum(start <= moment < end for moment in ended) / seconds, self.goodput(start, end)

    def overload(self, rate: float, end: float) -> None:
        with ThreadPoolExecutor(400) as pool:
            calls, due = [], time.monotonic()
            while (due := due + self.random.expovariate(rate)) < end:
                time.sleep(max(due - time.monotonic(), 0))
                calls.append(pool.submit(self.call))
            for call in calls:
                call.result()


def holdings(process: Process) -> str:
    return f"{process.megabytes():.0f} MB, {len(os.listdir(f'/proc/{process.child.pid}/fd'))} files"


def tier_hits(worker: Process) -> dict[str, int]:
    tiers = ("host", "disk", "peer")
    return {tier: round(worker.metric("baton_worker_tier_hits_total", f'tier="{tier}"')) for tier in tiers}


def soak() -> None:
    """20 minutes (or MINUTES) at twice capacity, with a worker killed every 20 s and a router every 2 minutes."""
    with ExitStack() as stack, background(1) as pool:
        config = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".toml"))
        print("max-queued-requests = 16", file=config, flush=True)
        worker_flags = [*WORKER, *TIERS, f"--kv-disk={stack.enter_context(tempfile.TemporaryDirectory())}"]
        run = Fleet(stack, worker_flags, 2, [f"--config={config.name}"])
        router_flags = [f"--config={config.name}", *(f"--worker={worker.address}" for worker in run.workers)]
        # One worker and one router live throughout, so that a leak has time to show.
        worker, router = run.workers[1], Process(stack, "router", *router_flags)
        callers = Callers([run.router.address, router.address])

        def report(when: str) -> None:
            pages = next(status.used_pages for status in run.status() if status.address != worker.address)
            print(
                f"{when}: router {holdings(run.router)}; worker {holdings(run.workers[0])}, {pages} pages in use",
                flush=True,
            )

        report("at the start")
        capacity, before = callers.saturate(CALM_SECONDS)
        print(f"capacity: {capacity:.1f} requests/s, {before:.0f} good tokens/s; {dict(callers.outcomes)}")
        assert callers.outcomes["whole"], "nothing was served"
        calm, callers.outcomes = callers.outcomes, Counter()

        start, kills = time.monotonic(), round(MINUTES * 60 / SECONDS_BETWEEN_KILLS)
        load = pool.submit(callers.overload, 2 * capacity, start + (kills + 1) * SECONDS_BETWEEN_KILLS)
        windows, cpu = [], time.process_time()
        time.sleep(SECONDS_BETWEEN_KILLS)
        for kill in range(1, kills + 1):
            if kill % 2 == 0:
                # The worker is killed while it hands off its streams and their pages.
                worker.child.terminate()
                time.sleep(random.uniform(0.1, 2))
            worker.kill()
            if kill % KILLS_BETWEEN_ROUTER_RESTARTS == 0:
                report(f"minute {kill * SECONDS_BETWEEN_KILLS / 60:.0f}")
                router.kill()
                router = Process(stack, "router", *router_flags, f"--listen={router.address}")
            worker = Process(stack, "worker", *worker_flags, f"--listen={worker.address}")
            wait_until(lambda: all(status.state == admin.WORKER_STATE_READY for status in run.status()))
            windows.append((time.monotonic(), start + (kill + 1) * SECONDS_BETWEEN_KILLS))
            time.sleep(max(windows[-1][1] - time.monotonic(), 0))
        callers_cores = (time.process_time() - cpu) / (time.monotonic() - start)
        load.result()
        stormy, callers.outcomes = callers.outcomes, calm
        print(dict(stormy))

        after = callers.saturate(CALM_SECONDS)[1]
        print(f"good tokens/s with no faults: {before:.0f} before, {after:.0f} after")
        # A killed worker's KV is gone, so the seconds after a kill go to computing its streams again.
        spans = {
            "throughout": [(end - SECONDS_BETWEEN_KILLS, end) for _, end in windows],
            "from ready to the next kill": windows,
            "in the 10 s before each kill": [(end - 10, end) for _, end in windows],
        }
        for name, parts in spans.items():
            rates = [callers.goodput(*part) for part in parts]
            thirds = (
                statistics.mean(rates[len(rates) * i // 3 : len(rates) * (i + 1) // 3]) for i in range(3)
            )
            print(
                f"{name}: {statistics.mean(rates):.0f} ({min(rates):.0f} to {max(rates):.0f});"
                f" by thirds of the run {', '.join(f'{rate:.0f}' for rate in thirds)}"
            )
        print(f"the callers took {callers_cores:.2f} cores")
        time.sleep(32)
        report("at rest")
        hits = tier_hits(run.workers[0])
        print(f"pages that the surviving worker did not compute: {hits}")
        assert all(hits.values()), "a tier was never used"
        assert not any(status.used_pages or status.running or status.waiting for status in run.status())
        assert not [outcome for outcome in stormy + calm if outcome.startswith(("LOST", "WRONG"))]


SCENARIOS = [soak]

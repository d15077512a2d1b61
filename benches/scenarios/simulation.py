"""How far `baton simulate` is from a real fleet of CPU workers under the same trace.

TRACE_SECONDS is about how long the trace keeps the fleet fully busy. The scenario takes five times that, and
half a minute for the doctor. MODEL names another model.
"""

import json
import os
import random
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from fleet import BINARY, SMALL, Fleet

MODEL = os.environ.get("MODEL", SMALL)
TRACE_SECONDS = float(os.environ.get("TRACE_SECONDS", "30"))
WORKERS = 2
# Each run's arrivals, as a share of the simulated capacity. The last overloads the fleet, to compare throughput.
LOADS = (0.5, 0.8, 3.0)
# Blocks of the size of a real page make the simulated cache hit exactly what the real one does.
BLOCK_TOKENS = 16
SYSTEM_PROMPT_BLOCKS = 8


def write_trace(path: Path, requests: int) -> None:
    """Poisson arrivals, one a second on average. Half of the prompts start with one of four system prompts."""
    draw = random.Random(1)
    seconds = 0.0
    lines = []
    for index in range(requests):
        seconds += draw.expovariate(1)
        shared = []
        if draw.random() < 0.5:
            first = SYSTEM_PROMPT_BLOCKS * draw.randrange(4)
            shared = list(range(first, first + SYSTEM_PROMPT_BLOCKS))
        own_tokens = min(round(draw.lognormvariate(4.8, 0.7)) + 1, 800)
        own = [1000 * (index + 1) + block for block in range(own_tokens // BLOCK_TOKENS)]
        request = {
            "timestamp": 1000 * seconds,
            "input_length": BLOCK_TOKENS * len(shared) + own_tokens,
            "output_length": draw.randint(16, 64),
            "hash_ids": shared + own,
        }
        lines.append(json.dumps(request))
    path.write_text("\n".join(lines))


@contextmanager
def pinned(cores: set[int]) -> Iterator[None]:
    """Processes that are started within this run on these cores alone."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def measure_rates(path: Path, cores: list[int]) -> None:
    """Runs a doctor on each worker's core at once, since busy neighbours share memory bandwidth and caches."""
    command = [BINARY, "doctor", "--device=cpu", "--stage=steps", f"--model={MODEL}", "--json"]
    doctors = []
    for core in cores:
        with pinned({core}):
            doctors.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    reports = [doctor.communicate()[0] for doctor in doctors]
    if any(doctor.returncode for doctor in doctors):
        raise RuntimeError("the doctor failed")
    path.write_text(reports[0])


def simulate(trace: Path, rates: Path, speed_up: float) -> dict[str, Any]:
    command = [BINARY, "simulate", str(trace), f"--block-tokens={BLOCK_TOKENS}", f"--speed-up={speed_up}"]
    command += [f"--model={MODEL}", f"--measured={rates}", f"--workers={WORKERS}", "--policy=baton", "--json"]
    # Pages that go between workers over loopback are copied by the same busy cores.
    command += ["--network-bandwidth=0.5"]
    run: dict[str, Any] = json.loads(subprocess.check_output(command))["runs"][0]
    return run


def bench(fleet: Fleet, trace: Path, speed_up: float) -> dict[str, Any]:
    results = trace.with_name("bench.json")
    command = [BINARY, "bench", f"--router={fleet.router.address}", f"--trace={trace}", f"--json={results}"]
    command += [f"--block-tokens={BLOCK_TOKENS}", f"--speed-up={speed_up}", "--max-seconds=600"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    run: dict[str, Any] = json.loads(results.read_text())["runs"][0]
    if run["failed"] or run["cut_off"]:
        raise RuntimeError(f"the real fleet did not finish the trace: {run}")
    return run


def print_errors(load: float, real: dict[str, Any], simulated: dict[str, Any]) -> None:
    figures = [("output tokens/s", real["output_tokens_per_second"], simulated["output_tokens_per_second"])]
    for name, real_key, simulated_key in [
        ("TTFT", "first_token_ms", "first_token_seconds"),
        ("gap", "between_tokens_ms", "seconds_between_tokens"),
    ]:
        for rank in ("p50", "p99"):
            figures.append((f"{name} {rank}, ms", real[real_key][rank], 1e3 * simulated[simulated_key][rank]))
    figures.append(("hit rate, %", 100 * real["cache_hit_rate"], 100 * simulated["hit_rate"]))
    for name, measured, predicted in figures:
        error = f"{predicted / measured - 1:+.0%}" if measured else "-"
        print(f"| {load:.0%} | {name} | {measured:.1f} | {predicted:.1f} | {error} |", flush=True)


def simulator() -> None:
    """The simulator's error against two one-thread workers, at two loads and in overload."""
    cores = sorted(os.sched_getaffinity(0))[:WORKERS]
    if len(cores) < WORKERS:
        raise RuntimeError(f"this scenario needs {WORKERS} cores")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trace = folder / "trace.jsonl"
        rates = folder / "doctor.json"
        measure_rates(rates, cores)

        # The capacity is the rate at which the simulated fleet finishes a burst.
        write_trace(trace, 200)
        burst = simulate(trace, rates, 1e6)
        output_tokens = [json.loads(line)["output_length"] for line in trace.read_text().splitlines()]
        capacity = burst["output_tokens_per_second"] / (sum(output_tokens) / len(output_tokens))
        requests = max(round(capacity * TRACE_SECONDS), 4)
        write_trace(trace, requests)
        own_rate = simulate(trace, rates, 1)["requests_per_second"]

        fleet = Fleet(stack, [f"--model={MODEL}", "--device=cpu", "--threads=1"], WORKERS, [])
        for worker, core in zip(fleet.workers, cores, strict=True):
            for thread in Path(f"/proc/{worker.child.pid}/task").iterdir():
                # A thread that loaded the model may have ended since the listing.
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), {core})
        print(f"{requests} requests; the simulated capacity is {capacity:.1f} requests/s\n")
        print("| Load | Figure | Real | Simulated | Error |\n|---|---|---|---|---|")
        for load in LOADS:
            speed_up = load * capacity / own_rate
            print_errors(load, bench(fleet, trace, speed_up), simulate(trace, rates, speed_up))


SCENARIOS = [simulator]

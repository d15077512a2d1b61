"""KV pages that come from host memory, from disk or from another worker, against computing them."""

import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

from fleet import ROOT, SMALL, Fleet, Process, Stream, admin, background, fleet, fresh, wait_until

PREFIX = 2000
ROUNDS = 5
# A pool of this size holds one prompt, so each request evicts the one before.
ONE_PROMPT = f"--kv-tokens={PREFIX + 16}"
HOST = "--kv-host-tokens=16384"


@contextmanager
def disk_folder() -> Iterator[Path]:
    """A folder for the disk tier. It lies beside the build, since the temporary folder may be in memory."""
    (ROOT / "target").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
        yield Path(folder)


def disk_flags(folder: Path) -> list[str]:
    return [f"--kv-disk={folder}", "--kv-disk-tokens=16384"]


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def serve_only(run: Fleet, chosen: Process) -> None:
    """Drains every other worker."""
    for worker in sorted(run.workers, key=lambda worker: worker is not chosen):
        run.admin.DrainWorker(admin.DrainWorkerRequest(address=worker.address, undo=worker is chosen))
    ready = admin.WORKER_STATE_READY
    wait_until(
        lambda: [worker.address for worker in run.status() if worker.state == ready] == [chosen.address]
    )


def report(run: Fleet, tier: str, computed: list[Stream], copied: list[Stream]) -> None:
    assert [stream.tokens for stream in copied] == [stream.tokens for stream in computed]
    pages = run.workers[-1].metric("baton_worker_tier_hits_total", f'tier="{tier}"')
    assert pages == ROUNDS * PREFIX // 16, f"{pages:.0f} pages came from {tier}"
    slow = statistics.median(map(Stream.first_token_seconds, computed))
    times = [stream.first_token_seconds() for stream in copied]
    fast = statistics.median(times)
    print(
        f"{tier}: {fast * 1e3:.0f} ms (at worst {max(times) * 1e3:.0f}), against {slow * 1e3:.0f} ms computed:"
        f" {slow / fast:.0f} times faster"
    )


def tiers() -> None:
    """The first token after a 2,000-token prefix from host memory, from disk and from a peer."""
    requests = [fresh(PREFIX + 1, 1) for _ in range(ROUNDS)]
    with fleet(SMALL, ONE_PROMPT, HOST) as run:
        computed = [run.generate(request) for request in requests]
        report(run, "host", computed, [run.generate(request) for request in requests])

    with disk_folder() as folder, fleet(SMALL, ONE_PROMPT, *disk_flags(folder)) as run:
        computed, copied = [run.generate(request) for request in requests], []
        for request in requests:
            drop_from_page_cache(folder)
            copied.append(run.generate(request))
        report(run, "disk", computed, copied)

    with fleet(SMALL, ONE_PROMPT, count=2) as run:
        computed, copied = [], []
        for request in requests:
            for worker, streams in zip(run.workers, (computed, copied)):
                serve_only(run, worker)
                streams.append(run.generate(request))
        report(run, "peer", computed, copied)


def unused_tiers() -> None:
    """Requests that never hit, on a full pool, with a tier that takes all their pages and with none."""
    with ExitStack() as stack:
        flags = {"none": [], "host": [HOST], "disk": disk_flags(stack.enter_context(disk_folder()))}
        runs = {name: stack.enter_context(fleet(SMALL, "--kv-tokens=1536", *flags[name])) for name in flags}
        rates: dict[str, list[float]] = {name: [] for name in runs}
        # The first two rounds fill the pool, and do not count.
        for _ in range(2 + 8 * ROUNDS):
            for name, run in runs.items():
                rates[name].append(run.throughput([fresh(256, 32) for _ in range(4)]))
        for name in ("host", "disk"):
            assert runs[name].workers[0].metric("baton_worker_tier_written_bytes_total", f'tier="{name}"')
            costs = [1 - rate / plain for rate, plain in zip(rates[name][2:], rates["none"][2:])]
            low, median, high = statistics.quantiles(costs)
            print(f"{name}: costs {median:.1%} of the throughput; quartiles {low:.1%} and {high:.1%}")


def drain_mid_stream(run: Fleet, old: Process, new: Process) -> Stream:
    serve_only(run, old)
    with background(1) as pool:
        stream = Stream()
        done = pool.submit(run.generate, fresh(PREFIX, 96), stream)
        wait_until(lambda: len(stream.tokens) >= 8)
        serve_only(run, new)
        assert done.result().summary.handoffs == 1
    return stream


def warm_handoff() -> None:
    """The longest pause of a stream whose worker is drained after a 2,000-token prompt."""
    # Both workers run at once, so each gets its own cores.
    with fleet(SMALL, f"--threads={max(len(os.sched_getaffinity(0)) // 2, 1)}", count=2) as run:
        streams = [drain_mid_stream(run, *run.workers) for _ in range(ROUNDS)]
    gaps = [later - earlier for stream in streams for earlier, later in pairwise(stream.times)]
    prompt = statistics.median(map(Stream.first_token_seconds, streams))
    print(
        f"the worst pause is {max(gaps) * 1e3:.0f} ms, {max(gaps) / prompt:.1%} of the prompt's {prompt * 1e3:.0f} ms;"
        f" the usual gap is {statistics.median(gaps) * 1e3:.0f} ms"
    )


SCENARIOS = [tiers, unused_tiers, warm_handoff]

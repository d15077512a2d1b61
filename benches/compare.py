#!/usr/bin/env python3
"""Compare Baton with llama.cpp and vLLM on one machine, in alternating runs.

Baton is timed through its router by `baton bench`; the peers run in this process, with no server in
their way. All get the same weights, fresh random prompts and greedy sampling. Each figure is the
median of its rounds, and each ratio the median of the ratios within a round.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path

import server
from formats import FORMATS, ModelVariant
from limits import Machine, limit, measure_machine
from peers import PEERS, WORKLOADS, Engine, Workload

COLOURS = {"baton": "#0072b2", "llama.cpp": "#d55e00", "vllm": "#009e73"}


@dataclass
class Row:
    model: str
    workload: str
    limit: float
    # Tokens a second, by engine, one for each round.
    rounds: dict[str, list[float]] = field(default_factory=dict)

    def median(self, engine: str) -> float:
        return statistics.median(self.rounds[engine])

    def cell(self, engine: str) -> str:
        if engine not in self.rounds:
            return "-"
        return f"{self.median(engine):,.0f} ({self.median(engine) / self.limit:.0%})"

    def ratio(self) -> float | None:
        """Baton against the faster peer."""
        peers = [engine for engine in self.rounds if engine != "baton"]
        if not peers:
            return None
        pairs = zip(self.rounds["baton"], self.rounds[max(peers, key=self.median)])
        return statistics.median(ours / theirs for ours, theirs in pairs)


@contextlib.contextmanager
def baton(options: argparse.Namespace, model: ModelVariant) -> Iterator[Engine]:
    def seconds(workload: Workload) -> float:
        results = Path(folder, "results.json")
        sizes = f"--concurrency {workload.requests} --prompt-tokens {workload.prompt}"
        sizes += f" --output-tokens {workload.output} --max-seconds 3600"
        bench = [options.baton, "bench", "--router", addresses.grpc, "--workload", "solo", *sizes.split()]
        subprocess.run([*bench, "--json", results], stdout=subprocess.DEVNULL, check=True)
        (run,) = json.loads(results.read_text())["runs"]
        if run["output_tokens"] != workload.requests * workload.output:
            sys.exit(f"Baton did not finish the workload: {run}")
        return run["seconds"]

    with tempfile.TemporaryDirectory() as folder, server.serve(options, model) as addresses:
        yield seconds


def compare(options: argparse.Namespace, model: ModelVariant, machine: Machine) -> Iterator[Row]:
    with contextlib.ExitStack() as loaded:
        engines = {"baton": loaded.enter_context(baton(options, model))}
        peers = [peer for peer in options.peers if model.format in PEERS[peer].formats]
        engines |= {peer: loaded.enter_context(PEERS[peer].load(model)) for peer in peers}
        for workload_name in options.workloads:
            workload = WORKLOADS[workload_name]
            row = Row(f"{model.name} {model.format}", workload_name, limit(model, workload, machine))
            for engine in engines.values():
                engine(Workload(workload.requests, min(workload.prompt, 32), min(workload.output, 4)))
            order = list(engines)
            for _ in range(options.rounds):
                for key in order:
                    speed = workload.counted_tokens / engines[key](workload)
                    row.rounds.setdefault(key, []).append(speed)
                    print(f"{row.model} {workload_name} {key}: {speed:.1f} tokens/s", file=sys.stderr)
                order.reverse()
            yield row


def engines_of(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(engine for row in rows for engine in row.rounds))


def table(rows: list[Row]) -> str:
    engines = engines_of(rows)
    header = ["Model", "Workload", *engines, "Limit", "Against the faster peer"]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        speeds = [row.cell(key) for key in engines]
        ratio = row.ratio()
        lines.append(
            [row.model, row.workload, *speeds, f"{row.limit:,.0f}", f"{ratio:.2f}×" if ratio else "-"]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(rows: list[Row]) -> str:
    """One group of bars for each row, each as long as its share of the limit."""
    engines = engines_of(rows)
    # In pixels: where the bars start, and the length of a bar that reaches the limit.
    left = 200
    full = 420
    group = 16 * len(engines) + 22
    height = 60 + group * len(rows)
    parts = [f'<rect width="760" height="{height}" fill="white"/>']
    parts.append('<text x="10" y="20" font-weight="bold">Tokens/s, against the limit of the machine</text>')
    for percent in range(0, 101, 25):
        x = left + full * percent // 100
        parts.append(f'<line x1="{x}" x2="{x}" y1="34" y2="{height - 24}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{height - 8}" text-anchor="middle">{percent}%</text>')
    for index, row in enumerate(rows):
        top = 42 + group * index
        parts.append(f'<text x="10" y="{top + 11}" font-weight="bold">{row.workload}</text>')
        parts.append(f'<text x="10" y="{top + 26}">{escape(row.model)}</text>')
        for place, key in enumerate(row.rounds):
            y, length = top + 16 * place, round(full * row.median(key) / row.limit)
            parts.append(f'<rect x="{left}" y="{y}" width="{length}" height="14" fill="{COLOURS[key]}"/>')
            parts.append(f'<text x="{left + length + 5}" y="{y + 11}">{key} {row.median(key):,.0f}</text>')
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif"'
    return "\n".join([opening + ' font-size="12">', *parts, "</svg>\n"])


def main() -> None:
    models = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
    installed = [name for name, peer in PEERS.items() if peer.version()]
    parser = argparse.ArgumentParser(description=__doc__)
    server.add_options(parser)
    parser.add_argument("--models", nargs="+", default=models, help="hub ids or folders")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:4])
    parser.add_argument("--peers", nargs="*", choices=installed, default=installed)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="writes every round's figure here")
    parser.add_argument("--svg", type=Path, help="writes a plot here")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; it must be at least 1")

    machine = measure_machine(options.baton)
    versions = {peer: PEERS[peer].version() for peer in options.peers}
    rows: list[Row] = []
    for source, name in itertools.product(options.models, options.formats):
        for row in compare(options, ModelVariant(source, name, options.gguf_folder), machine):
            rows.append(row)
            if options.json:
                saved = {"machine": asdict(machine), "versions": versions, "rows": list(map(asdict, rows))}
                options.json.write_text(json.dumps(saved, indent=2) + "\n")
            if options.svg:
                options.svg.write_text(plot(rows))
    print(table(rows))
    print(f"\nTokens/s, with the share of the limit that follows from {machine}.")
    print("Peers:", ", ".join(map(str, versions.values())) or "none")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Compare Baton with llama.cpp and vLLM on one machine, in alternating runs.

Baton is timed through its router by `baton bench`; the peers run in this process, with no server in
their way. All get the same bf16 weights, fresh random prompts and greedy sampling. Each figure is the
median of its rounds, and each ratio the median of the ratios within a round.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path

from peers import PEERS, WORKLOADS, Engine, Workload, model_config

COLOURS = {"baton": "#0072b2", "llama.cpp": "#d55e00", "vllm": "#009e73"}


@dataclass
class Machine:
    bytes_per_second: float
    flops_per_second: float


@dataclass
class Row:
    model: str
    workload: str
    limit: float
    # Tokens a second, by engine, one for each round.
    rounds: dict[str, list[float]] = field(default_factory=dict)

    def median(self, engine: str) -> float:
        return statistics.median(self.rounds[engine])

    def ratio(self) -> float | None:
        """Baton against the faster peer."""
        peers = [engine for engine in self.rounds if engine != "baton"]
        if not peers:
            return None
        pairs = zip(self.rounds["baton"], self.rounds[max(peers, key=self.median)])
        return statistics.median(ours / theirs for ours, theirs in pairs)


def measure_machine(binary: str) -> Machine:
    """The best of three, since anything else that runs can only lower a reading."""
    readings = []
    for _ in range(3):
        report = subprocess.run([binary, "doctor"], capture_output=True, text=True, check=False)
        found = re.search(r"([\d.]+) GB/s, ([\d.]+) GFLOP/s", report.stdout)
        if not found:
            sys.exit(f"`baton doctor` measured nothing:\n{report.stdout}{report.stderr}")
        readings.append((float(found[1]) * 1e9, float(found[2]) * 1e9))
    return Machine(*map(max, zip(*readings)))


def limit(model: Path, workload: Workload, machine: Machine) -> float:
    """Tokens a second if each step took only the longer of its bf16 bytes and its arithmetic."""
    config = model_config(model)
    width, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    head = config.get("head_dim") or width // heads
    queries, keys = heads * head, config.get("num_key_value_heads", heads) * head
    attention, mlp = (
        layers * width * (2 * queries + 2 * keys),
        layers * width * 3 * config["intermediate_size"],
    )
    # A dense model counts as one expert that every token takes.
    experts, chosen = config.get("num_local_experts", 1), config.get("num_experts_per_tok", 1)
    body = attention + chosen * mlp
    logits = width * config["vocab_size"]

    def step(position: int, tokens: int) -> float:
        pairs = tokens * position + tokens * (tokens + 1) / 2
        flops = workload.requests * (2 * body * tokens + 2 * logits + 4 * layers * queries * pairs)
        experts_read = experts * (1 - (1 - chosen / experts) ** (workload.requests * tokens))
        read = 2 * (attention + experts_read * mlp + logits)
        read += workload.requests * 4 * layers * keys * (position + tokens)
        return max(read / machine.bytes_per_second, flops / machine.flops_per_second)

    decodes = (step(workload.prompt + done, 1) for done in range(workload.output - 1))
    return workload.counted_tokens / (step(0, workload.prompt) + sum(decodes))


@contextlib.contextmanager
def baton(binary: str, model: Path, flags: list[str]) -> Iterator[Engine]:
    ports = ["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
    command = [binary, "serve", "--model", str(model), *ports, *flags]
    # Greedy output from random prompts loops, so drafts would flatter Baton.
    quiet = {"RUST_LOG": "warn", "BATON_SPECULATE": "off", **os.environ}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=quiet) as server,
    ):
        try:
            address = ""
            for line in server.stdout or ():
                if line.startswith("listening on "):
                    address = line.split()[-1]
                if line.startswith("ready"):
                    break
            else:
                sys.exit("`baton serve` ended before it was ready")

            def seconds(workload: Workload) -> float:
                results = Path(folder, "results.json")
                sizes = f"--concurrency {workload.requests} --prompt-tokens {workload.prompt}"
                sizes += f" --output-tokens {workload.output} --max-seconds 3600"
                bench = [binary, "bench", "--router", address, "--workload", "solo", *sizes.split()]
                subprocess.run([*bench, "--json", results], stdout=subprocess.DEVNULL, check=True)
                (run,) = json.loads(results.read_text())["runs"]
                if run["output_tokens"] != workload.requests * workload.output:
                    sys.exit(f"Baton did not finish the workload: {run}")
                return run["seconds"]

            yield seconds
        finally:
            server.terminate()


def compare(options: argparse.Namespace, name: str, machine: Machine) -> Iterator[Row]:
    model = Path(name)
    if not model.is_dir():
        from huggingface_hub import snapshot_download

        model = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"]))
    with contextlib.ExitStack() as loaded:
        ours = baton(options.baton, model, shlex.split(options.baton_flags))
        engines = {"baton": loaded.enter_context(ours)}
        engines |= {peer: loaded.enter_context(PEERS[peer].load(model)) for peer in options.peers}
        for workload_name in options.workloads:
            workload = WORKLOADS[workload_name]
            row = Row(Path(name).name, workload_name, limit(model, workload, machine))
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


def table(rows: list[Row]) -> str:
    engines = list(rows[0].rounds)
    header = ["Model", "Workload", *engines, "Limit", "Against the faster peer"]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        speeds = [f"{row.median(key):,.0f} ({row.median(key) / row.limit:.0%})" for key in engines]
        ratio = row.ratio()
        lines.append(
            [row.model, row.workload, *speeds, f"{row.limit:,.0f}", f"{ratio:.2f}×" if ratio else "-"]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(rows: list[Row]) -> str:
    """One group of bars for each row, each as long as its share of the limit."""
    engines, left, full = list(rows[0].rounds), 200, 420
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
        for place, key in enumerate(engines):
            y, length = top + 16 * place, round(full * row.median(key) / row.limit)
            parts.append(f'<rect x="{left}" y="{y}" width="{length}" height="14" fill="{COLOURS[key]}"/>')
            parts.append(f'<text x="{left + length + 5}" y="{y + 11}">{key} {row.median(key):,.0f}</text>')
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif"'
    return "\n".join([opening + ' font-size="12">', *parts, "</svg>\n"])


def main() -> None:
    models = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
    installed = [name for name, peer in PEERS.items() if peer.version()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baton", default="target/release/baton", help="the binary")
    parser.add_argument("--baton-flags", default="", help="for `baton serve`, as --baton-flags='--threads 2'")
    parser.add_argument("--models", nargs="+", default=models, help="hub ids or folders")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:4])
    parser.add_argument("--peers", nargs="*", choices=installed, default=installed)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="writes every round's figure here")
    parser.add_argument("--svg", type=Path, help="writes a plot here")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; it must be at least 1")
    if not Path(options.baton).is_file():
        parser.error(f"{options.baton} does not exist; run `cargo build --release`, or give --baton")

    machine = measure_machine(options.baton)
    versions = {peer: PEERS[peer].version() for peer in options.peers}
    rows: list[Row] = []
    for model in options.models:
        for row in compare(options, model, machine):
            rows.append(row)
            if options.json:
                saved = {"machine": asdict(machine), "versions": versions, "rows": list(map(asdict, rows))}
                options.json.write_text(json.dumps(saved, indent=2) + "\n")
            if options.svg:
                options.svg.write_text(plot(rows))
    print(table(rows))
    measured = f"{machine.bytes_per_second / 1e9:.1f} GB/s and {machine.flops_per_second / 1e9:.0f} GFLOP/s"
    print(f"\nTokens/s, with the share of the limit that follows from {measured}.")
    print("Peers:", ", ".join(map(str, versions.values())) or "none")


if __name__ == "__main__":
    main()

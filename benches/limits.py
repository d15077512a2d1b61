"""The speed that a machine's bandwidth and arithmetic allow."""

import re
import subprocess
import sys
from dataclasses import dataclass

from formats import Model
from peers import Workload


@dataclass
class Machine:
    bytes_per_second: float
    flops_per_second: float
    integer_ops_per_second: float

    def __str__(self) -> str:
        return (
            f"{self.bytes_per_second / 1e9:.1f} GB/s, {self.flops_per_second / 1e9:.0f} GFLOP/s "
            f"and {self.integer_ops_per_second / 1e9:.0f} integer GOP/s"
        )


def measure_machine(binary: str) -> Machine:
    """The best of three, since anything else that runs can only lower a reading."""
    readings = []
    for _ in range(3):
        report = subprocess.run([binary, "doctor"], capture_output=True, text=True, check=False)
        found = re.search(r"([\d.]+) GB/s, ([\d.]+) GFLOP/s, ([\d.]+) GOP/s", report.stdout)
        if not found:
            sys.exit(f"`baton doctor` measured nothing:\n{report.stdout}{report.stderr}")
        readings.append([float(figure) * 1e9 for figure in found.groups()])
    return Machine(*map(max, zip(*readings)))


def limit(model: Model, workload: Workload, machine: Machine) -> float:
    """Tokens a second if each step took only the longer of its bytes and its arithmetic."""
    config = model.config
    width, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    head = config.get("head_dim") or width // heads
    queries, keys = heads * head, config.get("num_key_value_heads", heads) * head
    attention = layers * width * (2 * queries + 2 * keys)
    mlp = layers * width * 3 * config["intermediate_size"]
    # A dense model counts as one expert that every token takes.
    experts, chosen = config.get("num_local_experts", 1), config.get("num_experts_per_tok", 1)
    logits = width * config["vocab_size"]
    layer_bits, head_bits = model.bits
    kv_bytes = 2 * layers * keys * (1 + 2 / head if model.format == "kv8" else 2)
    has_floats = model.format in ("bf16", "fp8", "kv8")
    matmul_peak = machine.flops_per_second if has_floats else machine.integer_ops_per_second

    def step(position: int, tokens: int) -> float:
        pairs = tokens * position + tokens * (tokens + 1) / 2
        multiplying = 2 * ((attention + chosen * mlp) * tokens + logits) / matmul_peak
        attending = 4 * layers * queries * pairs / machine.flops_per_second
        experts_read = experts * (1 - (1 - chosen / experts) ** (workload.requests * tokens))
        read = ((attention + experts_read * mlp) * layer_bits + logits * head_bits) / 8
        read += workload.requests * kv_bytes * (position + tokens)
        return max(read / machine.bytes_per_second, workload.requests * (multiplying + attending))

    decodes = (step(workload.prompt + done, 1) for done in range(workload.output - 1))
    return workload.counted_tokens / (step(0, workload.prompt) + sum(decodes))

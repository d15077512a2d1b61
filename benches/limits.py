"""The speed that a machine's bandwidth and arithmetic allow."""

import re
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from formats import ModelVariant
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


@dataclass
class RecurrentLayers:
    """The sizes of all recurrent layers of a model, added up."""

    count: int = 0
    weights: int = 0
    state_values: int = 0
    flops_per_token: int = 0

    @classmethod
    def of(cls, config: dict[str, Any]) -> "RecurrentLayers":
        count = sum(kind in ("linear_attention", "mamba") for kind in config.get("layer_types") or ())
        if not count:
            return cls()
        is_delta = "linear_num_key_heads" in config
        delta = "linear_num_key_heads linear_key_head_dim linear_num_value_heads linear_value_head_dim"
        mamba = "mamba_n_groups mamba_d_state mamba_n_heads mamba_d_head"
        key_heads, key_size, heads, head_size = (
            config[key] for key in (delta if is_delta else mamba).split()
        )
        values = heads * head_size
        convolved, state = values + 2 * key_heads * key_size, values * key_size
        # Beside the convolved values, the projections give a gate and time steps, and take the result back.
        projected = convolved + 2 * values + heads * (2 if is_delta else 1)
        return cls(
            count=count,
            weights=count * config["hidden_size"] * projected,
            state_values=count * (state + 3 * convolved),
            flops_per_token=count * ((7 if is_delta else 5) * state + 8 * convolved),
        )


def limit(model: ModelVariant, workload: Workload, machine: Machine) -> float:
    """Tokens a second if each step took only the longer of its bytes and its arithmetic."""
    config = model.config
    width, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    head = config.get("head_dim") or width // heads
    queries, keys = heads * head, config.get("num_key_value_heads", heads) * head
    recurrent = RecurrentLayers.of(config)
    attention_layers = layers - recurrent.count
    gates = queries if config["model_type"].startswith("qwen3_5") else 0
    mixing = attention_layers * width * (2 * queries + gates + 2 * keys) + recurrent.weights
    mlp = layers * width * 3 * config["intermediate_size"]
    # A dense model counts as one expert that every token takes.
    experts, chosen = config.get("num_local_experts") or 1, config.get("num_experts_per_tok") or 1
    logits = width * config["vocab_size"]
    layer_bits, head_bits = model.bits
    kv_bytes = 2 * attention_layers * keys * (1 + 2 / head if model.format == "kv8" else 2)
    has_floats = model.format in ("bf16", "fp8", "kv8")
    matmul_peak = machine.flops_per_second if has_floats else machine.integer_ops_per_second

    def step(position: int, tokens: int) -> float:
        pairs = tokens * position + tokens * (tokens + 1) / 2
        multiplying = 2 * ((mixing + chosen * mlp) * tokens + logits) / matmul_peak
        attending = (
            4 * attention_layers * queries * pairs + recurrent.flops_per_token * tokens
        ) / machine.flops_per_second
        experts_read = experts * (1 - (1 - chosen / experts) ** (workload.requests * tokens))
        read = ((mixing + experts_read * mlp) * layer_bits + logits * head_bits) / 8
        # A step reads each state and writes it, in f32.
        read += workload.requests * (kv_bytes * (position + tokens) + 8 * recurrent.state_values)
        return max(read / machine.bytes_per_second, workload.requests * (multiplying + attending))

    decodes = (step(workload.prompt + done, 1) for done in range(workload.output - 1))
    return workload.counted_tokens / (step(0, workload.prompt) + sum(decodes))

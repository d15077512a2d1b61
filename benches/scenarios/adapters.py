"""What LoRA adapters cost: in a batch that mixes them, and while they are only registered."""

import json
import random
import statistics
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

from fleet import LARGE, MEDIUM, SMALL, Fleet, admin, fleet, fresh


class Shape(NamedTuple):
    layers: int
    hidden: int
    kv_width: int
    mlp_width: int

    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """The inputs and the outputs of each linear layer of a block."""
        return {
            "self_attn.q_proj": (self.hidden, self.hidden),
            "self_attn.k_proj": (self.hidden, self.kv_width),
            "self_attn.v_proj": (self.hidden, self.kv_width),
            "self_attn.o_proj": (self.hidden, self.hidden),
            "mlp.gate_proj": (self.hidden, self.mlp_width),
            "mlp.up_proj": (self.hidden, self.mlp_width),
            "mlp.down_proj": (self.mlp_width, self.hidden),
        }


SHAPES = {
    SMALL: Shape(30, 576, 192, 1536),
    MEDIUM: Shape(32, 960, 320, 2560),
    LARGE: Shape(24, 2048, 2048, 8192),
}
RANK = 16
# Turns any byte into the high byte of a bf16 between 2⁻⁷ and 2⁻⁵, of either sign.
HIGH_BYTES = bytes(byte & 0x80 | 0x3C for byte in range(256))


def write_adapter(folder: Path, shape: Shape, seed: int, only: tuple[str, ...] = ("_proj",)) -> Path:
    """Writes random weights as PEFT saves them, for the linear layers whose names end in one of `only`."""
    header: dict[str, object] = {}
    size = 0
    for layer in range(shape.layers):
        for module, (inputs, outputs) in shape.linear_layers().items():
            if not module.endswith(only):
                continue
            for matrix, rows, columns in (("lora_A", RANK, inputs), ("lora_B", outputs, RANK)):
                name = f"base_model.model.model.layers.{layer}.{module}.{matrix}.weight"
                end = size + 2 * rows * columns
                header[name] = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [size, end]}
                size = end
    values = bytearray(random.Random(seed).randbytes(size))
    values[1::2] = values[1::2].translate(HIGH_BYTES)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + values)
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK})
    )
    return folder


def summary(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.1%} (from {min(ratios):.1%} to {max(ratios):.1%} in {len(ratios)} rounds)"


def crowd(run: Fleet, names: list[str], prompt: int, output: int) -> float:
    return run.throughput([fresh(prompt, output, model=names[stream % len(names)]) for stream in range(32)])


def compare_crowds(model: str, rounds: int) -> None:
    names = [f"adapter-{number}" for number in range(8)]
    with tempfile.TemporaryDirectory() as root:
        folders = [write_adapter(Path(root, name), SHAPES[model], seed) for seed, name in enumerate(names)]
        with fleet(model, *(f"--adapter={folder.name}={folder}" for folder in folders)) as run:
            # This brings every adapter into its slot.
            crowd(run, names, 8, 2)
            for prompt, output in ((128, 128), (8, 128)):
                base: list[float] = []
                mixed: list[float] = []
                for turn in range(rounds):
                    # Each side goes first in every other round, so that a drift favours neither.
                    for rates, served in ((base, [model]), (mixed, names))[:: (-1) ** turn]:
                        rates.append(crowd(run, served, prompt, output))
                print(
                    f"{model}, {prompt} + {output} tokens: {statistics.median(base):.0f} tokens/s on the base model, "
                    f"{statistics.median(mixed):.0f} over adapters, {summary([a / b for a, b in zip(mixed, base)])}",
                    flush=True,
                )


def adapters() -> None:
    """The throughput of 32 streams over 8 adapters of LoRA rank 16, as a share of the base model's."""
    compare_crowds(SMALL, 6)
    compare_crowds(MEDIUM, 4)


def large_adapters() -> None:
    """The throughput of 32 streams over 8 adapters, as a share of the base model's, on the 1.7B model."""
    compare_crowds(LARGE, 2)


def idle_adapters() -> None:
    """A lone request to the base model with 500 adapters registered, and with none."""
    with tempfile.TemporaryDirectory() as root:
        flags = (f"--allow-source={root}", "--adapter-host-mib=2000")
        with fleet(SMALL) as bare, fleet(SMALL, *flags) as laden:
            for seed in range(500):
                # With PEFT's default layers, the adapters take 0.9 GB together.
                folder = write_adapter(
                    Path(root, f"adapter-{seed}"), SHAPES[SMALL], seed, ("q_proj", "v_proj")
                )
                laden.admin.AddAdapter(admin.AddAdapterRequest(name=folder.name, source=str(folder)))
            first_tokens: dict[Fleet, list[float]] = {bare: [], laden: []}
            later_tokens: dict[Fleet, list[float]] = {bare: [], laden: []}
            for turn in range(40):
                for run in (bare, laden)[:: (-1) ** turn]:
                    stream = run.generate(fresh(32, 32, model=SMALL))
                    first_tokens[run].append(stream.first_token_seconds())
                    later_tokens[run].append(1 / stream.decode_rate())
    for what, seconds in (("the first token", first_tokens), ("each later token", later_tokens)):
        without, among = (1e3 * statistics.median(seconds[run]) for run in (bare, laden))
        print(f"{what}: {without:.2f} ms with no adapters, {among:.2f} ms with 500")


SCENARIOS = [adapters, large_adapters, idle_adapters]

"""The forms in which the benchmarks give one model to Baton and to its peers."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf_files import gguf_files

# In these formats, Baton and llama.cpp read the same GGUF file.
GGUF_FORMATS = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")
# Formats that Baton makes from the bf16 checkpoint, each with its flags and the bits of a layer's weight.
OWN_FORMATS = {
    "bf16": ([], 16.0),
    "int8": (["--quantize", "int8"], 8.5),
    "fp8": (["--quantize", "fp8"], 8.0),
    "int4": (["--quantize", "int4"], 4.5),
    "kv8": (["--kv-bits", "8"], 16.0),
}
FORMATS = (*OWN_FORMATS, *GGUF_FORMATS)


@dataclass
class ModelVariant:
    """One model in one of the formats."""

    # A hub id or a folder, of a bf16 checkpoint.
    source: str
    format: str
    # Where GGUF files are kept between runs.
    gguf_folder: Path

    @property
    def name(self) -> str:
        return Path(self.source).name

    @cached_property
    def folder(self) -> Path:
        if Path(self.source).is_dir():
            return Path(self.source)
        from huggingface_hub import snapshot_download

        patterns = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
        return Path(snapshot_download(self.source, allow_patterns=patterns))

    @cached_property
    def config(self) -> dict[str, Any]:
        return json.loads((self.folder / "config.json").read_text())

    @cached_property
    def gguf(self) -> Path:
        self.gguf_folder.mkdir(parents=True, exist_ok=True)
        return gguf_files(self.folder, self.gguf_folder / self.name, [self.format])[self.format]

    @property
    def baton_flags(self) -> list[str]:
        if self.format in GGUF_FORMATS:
            return ["--model", str(self.gguf)]
        return ["--model", str(self.folder), *OWN_FORMATS[self.format][0]]

    @cached_property
    def bits(self) -> tuple[float, float]:
        """The mean size of a weight, with its scales: in the layers, and in the head."""
        if self.format in OWN_FORMATS:
            bits = OWN_FORMATS[self.format][1]
            return bits, 16.0 if bits == 16 else OWN_FORMATS["int8"][1]
        from gguf import GGUFReader

        tensors = {tensor.name: tensor for tensor in GGUFReader(self.gguf).tensors}
        layers = [tensor for name, tensor in tensors.items() if name.startswith("blk.")]
        head = tensors.get("output.weight", tensors["token_embd.weight"])
        in_layers = 8 * sum(tensor.n_bytes for tensor in layers) / sum(tensor.n_elements for tensor in layers)
        return in_layers, 8 * head.n_bytes / head.n_elements

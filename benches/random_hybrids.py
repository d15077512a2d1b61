#!/usr/bin/env python3
"""Writes checkpoints with random weights in the shapes of two recurrent hybrids.

They borrow SmolLM2's tokenizer, since llama.cpp's converter takes only those that it knows.
It needs torch and transformers.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIGS = Path(__file__).parent.parent / "crates/baton/src/doctor/configs"
MODELS = ("qwen3.5-0.8b", "granite-4.0-h-350m")


def write(config: dict[str, Any], folder: Path) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoConfig, AutoModelForCausalLM

    if config.get("num_local_experts") == 0:
        # llama.cpp refuses the default, which chooses two of no experts.
        config = {**config, "num_experts_per_tok": 0}
    torch.manual_seed(0)
    settings = AutoConfig.for_model(**config, eos_token_id=2)
    AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="target/random", help="gets a folder for each model")
    options = parser.parse_args()
    for name in MODELS:
        write(json.loads((CONFIGS / f"{name}.json").read_text()), options.folder / name)
        print(options.folder / name)


if __name__ == "__main__":
    main()

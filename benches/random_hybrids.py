#!/usr/bin/env python3
"""Writes checkpoints with random weights in the shapes of two recurrent hybrids.

They borrow SmolLM2's tokenizer, since llama.cpp's converter takes only those that it knows.
It needs torch and transformers.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": 6 * (3 * ["linear_attention"] + ["full_attention"]),
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_num_value_heads": 16,
        "linear_value_head_dim": 128,
    },
    "granite-4.0-h-350m": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100_352,
        "max_position_embeddings": 32_768,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "num_hidden_layers": 32,
        "layer_types": ["attention" if layer in (10, 13, 17, 27) else "mamba" for layer in range(32)],
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "position_embedding_type": "nope",
        "mamba_n_groups": 1,
        "mamba_d_state": 128,
        "mamba_n_heads": 48,
        "mamba_d_head": 32,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.246,
        "logits_scaling": 3.0,
        "rms_norm_eps": 1e-5,
    },
}


def write(config: dict[str, Any], folder: Path) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = AutoConfig.for_model(**config, tie_word_embeddings=True, eos_token_id=2)
    AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="target/random", help="gets a folder for each model")
    options = parser.parse_args()
    for name, config in CONFIGS.items():
        write(config, options.folder / name)
        print(options.folder / name)


if __name__ == "__main__":
    main()

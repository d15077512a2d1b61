#!/usr/bin/env python3
"""Measure what each quantized format loses, in Baton and in llama.cpp.

The loss is the mean distance of a text's log-probs from those that transformers computes in f32, with the
bf16 weights. It fails if Baton loses more than llama.cpp does with the same file, or with one of that size.
"""

import argparse
import functools
import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import server
from formats import FORMATS, ModelVariant
from peers import PEERS, llama_cpp_settings, llama_cpp_weights

PASSAGE_TOKENS = 512
# The manual of the first release: a text that never changes, and that no model has seen.
DEFAULT_TEXT = [f"57f9fe8:docs/{page}.md" for page in ("architecture", "determinism", "faults", "routing")]
# A format that only Baton has may lose as much as this GGUF format does in llama.cpp.
BOUNDS = {"int8": "q8_0", "kv8": "q8_0", "int4": "q4_0"}
# Two engines that round their activations differently are this far apart by chance.
CHANCE = 1.03

Passages = list[list[int]]


def read_passages(model: ModelVariant, text: Path | None, count: int) -> Passages:
    from transformers import AutoTokenizer

    words = text.read_text() if text else subprocess.check_output(["git", "show", *DEFAULT_TEXT], text=True)
    tokens = AutoTokenizer.from_pretrained(model.folder).encode(words)
    starts = range(0, len(tokens) - PASSAGE_TOKENS + 1, PASSAGE_TOKENS)[:count]
    if len(starts) < count:
        sys.exit(f"the text has {len(tokens)} tokens, too few for {count} passages of {PASSAGE_TOKENS}")
    return [tokens[start : start + PASSAGE_TOKENS] for start in starts]


def of_next_tokens(logits: np.ndarray, tokens: list[int]) -> np.ndarray:
    """The log-prob of each token but the first."""
    shifted = logits[:-1] - logits[:-1].max(1, keepdims=True)
    return shifted[np.arange(len(shifted)), tokens[1:]] - np.log(np.exp(shifted).sum(1))


def in_transformers(model: ModelVariant, passages: Passages) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32).requires_grad_(False)
    return np.stack([of_next_tokens(network(torch.tensor([ids])).logits[0].numpy(), ids) for ids in passages])


def in_llama_cpp(model: ModelVariant, passages: Passages) -> np.ndarray:
    import llama_cpp as llama

    found = []
    with llama_cpp_weights(model) as weights:
        for tokens in passages:
            context = llama.llama_init_from_model(weights, llama_cpp_settings(1, len(tokens), len(tokens)))
            batch = llama.llama_batch_init(len(tokens), 0, 1)
            batch.n_tokens = len(tokens)
            for index, token in enumerate(tokens):
                batch.token[index], batch.pos[index], batch.logits[index] = token, index, True
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            if status := llama.llama_decode(context, batch):
                sys.exit(f"llama_decode failed with status {status}")
            shape = (len(tokens), model.config["vocab_size"])
            found.append(
                of_next_tokens(np.ctypeslib.as_array(llama.llama_get_logits(context), shape), tokens)
            )
            llama.llama_batch_free(batch)
            llama.llama_free(context)
    return np.stack(found)


def in_baton(options: argparse.Namespace, model: ModelVariant, passages: Passages) -> np.ndarray:
    with server.serve(options, model) as addresses:
        body = json.dumps({"prompt": passages, "echo": True, "logprobs": 0, "max_tokens": 0}).encode()
        with urllib.request.urlopen(f"http://{addresses.http}/v1/completions", body) as reply:
            return np.array(
                [choice["logprobs"]["token_logprobs"][1:] for choice in json.load(reply)["choices"]]
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    server.add_options(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub id or a folder")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--text", type=Path, help="by default, pages of this manual")
    parser.add_argument("--passages", type=int, default=8, help=f"of {PASSAGE_TOKENS} tokens each")
    options = parser.parse_args()

    models = {name: ModelVariant(options.model, name, options.gguf_folder) for name in FORMATS}
    passages = read_passages(models["bf16"], options.text, options.passages)
    reference = in_transformers(models["bf16"], passages)

    @functools.cache
    def their_loss(name: str) -> float:
        return np.abs(in_llama_cpp(models[name], passages) - reference).mean()

    print("| Format | Bits | Baton | llama.cpp |\n|---|---|---|---|")
    worse = []
    for name in options.formats:
        ours, peer = (
            np.abs(in_baton(options, models[name], passages) - reference).mean(),
            BOUNDS.get(name, name),
        )
        theirs = their_loss(peer) if peer in PEERS["llama.cpp"].formats else None
        beside = "-" if theirs is None else f"{theirs:.4f} ({peer})"
        print(f"| {name} | {models[name].bits[0]:.1f} | {ours:.4f} | {beside} |", flush=True)
        if theirs is not None and name != "bf16" and ours > CHANCE * theirs:
            worse.append(name)
    if worse:
        sys.exit(f"Baton loses more than llama.cpp with {', '.join(worse)}")


if __name__ == "__main__":
    main()

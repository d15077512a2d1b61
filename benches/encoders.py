#!/usr/bin/env python3
"""Compare Baton's encoders with their usual peers on one machine, in alternating runs.

`image` is SmolVLM's time to the first token for a new photo, against transformers. `passages` is the time to
embed texts of mixed lengths, against ONNX Runtime in f32. Every engine starts from the file or the texts. Baton is
timed through its router; a peer runs in this process, in the fastest of several settings.
"""

import argparse
import contextlib
import io
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import baton
import numpy as np
import server
from formats import ModelVariant
from huggingface_hub import hf_hub_download
from PIL import Image

IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this picture?"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# The same weights, exported in f32.
ONNX_EMBEDDER = "Xenova/all-MiniLM-L6-v2"
# The passages' lengths in words are spread evenly on a log scale between these.
FEWEST_WORDS, MOST_WORDS = 8, 200
THREADS = len(os.sched_getaffinity(0))

# Takes an input, and gives a result that all engines must agree on.
Engine = Callable[[Any], Any]


@dataclass
class Contest:
    title: str
    baton: Engine
    peer_name: str
    peer: Engine
    # Gives an input that no engine has seen, so that no cache helps.
    new_input: Callable[[], Any]
    # Takes Baton's result and the peer's, and says how well they agree. Exits if they do not.
    check: Callable[[Any, Any], str]


def timed(engine: Engine, given: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = engine(given)
    return time.perf_counter() - began, result


def fastest(candidates: dict[str, Engine], sample: Any) -> str:
    """Times each candidate on its second run, since the first warms it up."""
    seconds = {name: min(timed(engine, sample)[0] for _ in range(2)) for name, engine in candidates.items()}
    for name, taken in seconds.items():
        print(f"{name}: {taken:.3f} s for the sample", file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)


@contextlib.contextmanager
def connect(options: argparse.Namespace, model: ModelVariant) -> Iterator[baton.Client]:
    with server.serve(options, model) as addresses, baton.Client(addresses.grpc) as client:
        yield client


def new_photo(width: int, height: int) -> bytes:
    """A JPEG of smooth random colours."""
    colours = Image.frombytes("RGB", (40, 30), random.randbytes(40 * 30 * 3))
    file = io.BytesIO()
    colours.resize((width, height), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()


@contextlib.contextmanager
def image(options: argparse.Namespace) -> Iterator[Contest]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(THREADS)
    model = ModelVariant(IMAGE_MODEL, "bf16", options.gguf_folder)
    processor = AutoProcessor.from_pretrained(model.folder)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    @torch.inference_mode()
    def with_transformers(weights: Any, file: bytes, **settings: Any) -> int:
        photo = Image.open(io.BytesIO(file))
        inputs = processor(text=[prompt], images=[[photo]], return_tensors="pt", **settings)
        weights.generate(**inputs.to(weights.dtype), max_new_tokens=1, do_sample=False)
        return inputs["input_ids"].shape[1]

    def with_baton(file: bytes) -> int:
        message = baton.Message(role="user", parts=[baton.image_part(file), baton.text_part(QUESTION)])
        request = baton.GenerateRequest(messages=[message], max_tokens=1)
        return client.call(lambda stub: stub.Complete, request).summary.prompt_tokens

    def check(ours: int, theirs: int) -> str:
        if ours != theirs:
            sys.exit(f"Baton's prompt has {ours} tokens, and transformers' has {theirs}")
        return f"both prompts have {ours} tokens"

    peers = {}
    for name, dtype in [("f32", torch.float32), ("bf16", torch.bfloat16)]:
        weights = AutoModelForImageTextToText.from_pretrained(model.folder, dtype=dtype)
        peers[f"transformers {metadata.version('transformers')}, {name}"] = partial(
            with_transformers, weights
        )
    on_one_tile: dict[str, Engine] = {
        name: partial(peer, do_image_splitting=False) for name, peer in peers.items()
    }
    best = fastest(on_one_tile, new_photo(512, 512))
    width, height = options.photo
    with connect(options, model) as client:
        with_baton(new_photo(1024, 64))
        title = f"{model.name}, first token for a {width} × {height} JPEG"
        yield Contest(title, with_baton, best, peers[best], partial(new_photo, width, height), check)


def new_passages(words: list[str], count: int) -> list[str]:
    """Any `count` passages have the same lengths, in a new order."""
    lengths = np.geomspace(FEWEST_WORDS, MOST_WORDS, count).round().astype(int).tolist()
    random.shuffle(lengths)
    return [" ".join(random.choices(words, k=length)) for length in lengths]


def onnx_sessions() -> dict[str, Any]:
    """The graph as it was exported, and with its attention, norms and GELU fused by ONNX Runtime's optimizer."""
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    exported = hf_hub_download(ONNX_EMBEDDER, "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        fused = str(Path(folder, "fused.onnx"))
        optimize_model(exported, "bert", opt_level=0).save_model_to_file(fused)
        files = {"as exported": exported, "fused": fused}
        return {name: onnxruntime.InferenceSession(file, settings) for name, file in files.items()}


@contextlib.contextmanager
def passages(options: argparse.Namespace) -> Iterator[Contest]:
    from tokenizers import Tokenizer

    model = ModelVariant(EMBEDDER, "bf16", options.gguf_folder)
    tokenizer = Tokenizer.from_file(str(model.folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # Each of these words is one token.
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())

    def with_onnx_runtime(session: Any, batch_size: int, texts: list[str]) -> np.ndarray:
        """Sorts the texts by length, so that a batch has next to no padding."""
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        sums = np.empty((len(rows), model.config["hidden_size"]), np.float32)
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            ids = np.zeros((len(batch), len(rows[batch[-1]])), np.int64)
            for place, index in enumerate(batch):
                ids[place, : len(rows[index])] = rows[index]
            mask = (ids != 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            hidden = session.run(None, inputs)[0]
            sums[batch] = np.einsum("btd,bt->bd", hidden, mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def with_baton(texts: list[str]) -> Any:
        return client.embed(baton.EmbedRequest(inputs=texts))

    def check(reply: Any, theirs: np.ndarray) -> str:
        ours = np.array([list(embedding.values) for embedding in reply.embeddings])
        cosine = (ours * theirs).sum(axis=1).min()
        if not cosine > 0.999:
            sys.exit(f"an embedding of Baton's has a cosine of {cosine} with ONNX Runtime's")
        return f"{reply.prompt_tokens:,} tokens; the lowest cosine between the two is {cosine:.5f}"

    peers: dict[str, Engine] = {}
    for (graph, session), batch_size in itertools.product(onnx_sessions().items(), [1, 4, 8, 32]):
        name = f"ONNX Runtime {metadata.version('onnxruntime')}, {graph}, batches of {batch_size}"
        peers[name] = partial(with_onnx_runtime, session, batch_size)
    # Texts of the mean length, since a small sample of mixed ones would need far more padding than the whole.
    mean_words = round(np.geomspace(FEWEST_WORDS, MOST_WORDS).mean())
    sample = [" ".join(random.choices(words, k=mean_words)) for _ in range(min(64, options.passages))]
    best = fastest(peers, sample)
    with connect(options, model) as client:
        with_baton(sample)
        title = f"{model.name}, {options.passages:,} passages of {FEWEST_WORDS} to {MOST_WORDS} words"
        new_input = partial(new_passages, words, options.passages)
        yield Contest(title, with_baton, best, peers[best], new_input, check)


def report(contest: Contest, rounds: int) -> str:
    """Runs the rounds, and gives a row of the table."""
    engines = {"baton": contest.baton, "peer": contest.peer}
    seconds: dict[str, list[float]] = {key: [] for key in engines}
    order = list(engines)
    for _ in range(rounds):
        given, results = contest.new_input(), {}
        for key in order:
            taken, results[key] = timed(engines[key], given)
            seconds[key].append(taken)
            print(f"{contest.title}, {key}: {taken:.2f} s", file=sys.stderr)
        print(contest.check(results["baton"], results["peer"]), file=sys.stderr)
        order.reverse()
    ours, theirs = (statistics.median(seconds[key]) for key in engines)
    ratio = statistics.median(peer / own for own, peer in zip(seconds["baton"], seconds["peer"]))
    return f"| {contest.title} | {ours:.2f} s | {theirs:.2f} s | {ratio:.2f}× | {contest.peer_name} |"


WORKLOADS = {"image": image, "passages": passages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    server.add_options(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--photo", nargs=2, type=int, default=[1600, 1200], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(options.rounds, options.passages, *options.photo) < 1:
        parser.error("--rounds, --passages and --photo must be at least 1")

    rows = ["| Workload | Baton | Peer | Baton's speed | The peer's fastest setting |", "|---" * 5 + "|"]
    for name in options.workloads:
        with WORKLOADS[name](options) as contest:
            rows.append(report(contest, options.rounds))
    print("\n".join(rows))
    print(f"\nMedians of {options.rounds} rounds, on {THREADS} cores.")


if __name__ == "__main__":
    main()

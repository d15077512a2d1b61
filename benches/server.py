"""Runs `baton serve` for a benchmark."""

import argparse
import contextlib
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from formats import ModelVariant


@dataclass
class Addresses:
    grpc: str
    http: str


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--baton", type=binary, default="target/release/baton", help="the binary")
    parser.add_argument("--baton-flags", default="", help="for `baton serve`, as --baton-flags='--threads 2'")
    parser.add_argument("--gguf-folder", type=Path, default="target/gguf", help="keeps the GGUF files")


def binary(path: str) -> str:
    if not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"{path} does not exist; run `cargo build --release`")
    return path


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def serve(options: argparse.Namespace, model: ModelVariant) -> Iterator[Addresses]:
    addresses = Addresses(free_address(), free_address())
    command = [options.baton, "serve", *model.baton_flags, *shlex.split(options.baton_flags)]
    command += ["--listen", addresses.grpc, "--http-listen", addresses.http]
    # Greedy output from random prompts loops, so drafts would flatter Baton.
    quiet = {"RUST_LOG": "warn", "BATON_SPECULATE": "off", **os.environ}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=quiet) as server:
        try:
            if not any(line.startswith("ready") for line in server.stdout or ()):
                sys.exit("`baton serve` ended before it was ready")
            yield addresses
        finally:
            server.terminate()

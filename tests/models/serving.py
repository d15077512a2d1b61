"""Runs `baton serve` for a test."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def serve(model: str, *flags: str, grpc: str | None = None) -> Iterator[str]:
    """Yields the server's HTTP address once it is ready."""
    http = free_address()
    command = [os.environ["BATON"], "serve", "--model", model, "--kv-tokens", "4096", *flags]
    command += ["--listen", grpc or free_address(), "--http-listen", http]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("BATON")}
    environment.setdefault("RUST_LOG", "error")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout and any(line.startswith("ready") for line in process.stdout)
            yield http
        finally:
            process.terminate()

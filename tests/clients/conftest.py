"""Serves the real model once, for every test."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXTURES = Path(__file__).parents[1] / "fixtures"
# The model's own template is ChatML too, but has no tools or think tags.
TEMPLATE = FIXTURES / "text" / "qwen" / "chat_template.jinja"


@dataclass
class Served:
    grpc: str
    http: str
    process: subprocess.Popen[str]


def free_addresses() -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (one, other)]


@contextmanager
def start(*arguments: str) -> Iterator[Served]:
    """A `baton` process on free ports, once it is ready."""
    grpc, http = free_addresses()
    command = [os.environ["BATON"], *arguments, "--listen", grpc, "--http-listen", http]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("BATON")}
    environment.setdefault("RUST_LOG", "error")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout and any(line.startswith("ready") for line in process.stdout)
            yield Served(grpc, http, process)
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()


def serve(model: str, template: Path) -> AbstractContextManager[Served]:
    return start("serve", "--device=cpu", "--model", model, "--chat-template", str(template))


@pytest.fixture(scope="session")
def served() -> Iterator[Served]:
    with serve(MODEL, TEMPLATE) as served:
        yield served


@pytest.fixture(scope="session")
def client(served: Served) -> Iterator[openai.OpenAI]:
    # Strict validation checks every reply against the library's own types.
    url = f"http://{served.http}/v1"
    with openai.OpenAI(
        base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client

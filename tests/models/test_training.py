"""examples/train.py against a real fleet. The example itself checks that Score repeats each rollout's bits."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from serving import free_address, serve

ROOT = Path(__file__).parents[2]
TINY = str(ROOT / "tests/fixtures/models/llama")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def router(model: str, tmp_path: Path) -> Iterator[str]:
    address = free_address()
    with serve(model, f"--allow-source={tmp_path}", "--workers=2", grpc=address):
        yield address


@pytest.mark.parametrize(
    ("model", "flags"),
    [(TINY, ["--steps=40"]), (TINY, ["--whole-model", "--learning-rate=2e-3"]), (SMOL, ["--steps=4"])],
    ids=["tiny-adapter", "tiny-whole", "smol-adapter"],
)
def test_training_raises_the_reward(model: str, flags: list[str], router: str, tmp_path: Path) -> None:
    command = [
        sys.executable,
        str(ROOT / "examples/train.py"),
        model,
        str(tmp_path),
        f"--router={router}",
        *flags,
    ]
    output = subprocess.check_output(command, text=True)
    print(output)
    steps = re.findall(r"reward (\S+) gap (\S+) (\S+)", output)
    rewards, gaps, revisions = zip(*steps, strict=True)
    assert float(rewards[-1]) > 3 * float(rewards[0])
    # Stale weights in the fleet would show here.
    assert max(map(float, gaps)) < 0.1
    assert len(set(revisions)) > len(revisions) // 2

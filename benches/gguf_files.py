"""Makes GGUF files with llama.cpp's own converter and quantizer.

    LLAMA_CPP_SOURCE=llama.cpp python benches/gguf_files.py MODEL_FOLDER out/name q8_0 q4_k_m

LLAMA_CPP_SOURCE is llama.cpp's source, which llama-cpp-python's source package has in vendor/llama.cpp.
Converting needs torch, transformers and sentencepiece, and quantizing needs llama-cpp-python.
"""

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path


def llama_cpp_source() -> Path:
    source = Path(os.environ.get("LLAMA_CPP_SOURCE", ""))
    if not (source / "convert_hf_to_gguf.py").is_file():
        raise SystemExit("set LLAMA_CPP_SOURCE to the folder that holds llama.cpp's convert_hf_to_gguf.py")
    return source


def convert(model: Path, path: Path) -> None:
    """Writes the checkpoint in the folder `model` as GGUF, in bf16."""
    converter = llama_cpp_source() / "convert_hf_to_gguf.py"
    command: list[str | Path] = [sys.executable, converter, model, "--outtype", "bf16", "--outfile", path]
    if json.loads((model / "config.json").read_text())["model_type"].startswith(("qwen3_5", "qwen3_next")):
        # Otherwise the converter demands a draft head, which no benchmark uses.
        command.append("--no-mtp")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"llama.cpp could not convert {model}:\n{done.stderr[-2000:]}")


def quantize(source: Path, path: Path, kind: str, keep_split: bool = False) -> None:
    """`kind` is one of llama-quantize's types, such as q4_k_m."""
    import llama_cpp as llama
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    settings.keep_split = keep_split
    if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize {source} to {kind}")


def gguf_files(model: Path, stem: Path, kinds: Iterable[str]) -> dict[str, Path]:
    """Gives STEM-KIND.gguf for bf16 and for each of `kinds`, and makes those that do not exist yet."""
    paths = {kind: Path(f"{stem}-{kind}.gguf") for kind in ("bf16", *kinds)}
    for kind, path in paths.items():
        if path.exists():
            continue
        # A run that is stopped must not leave half a file under the final name.
        draft = path.with_suffix(".draft")
        if kind == "bf16":
            convert(model, draft)
        else:
            quantize(paths["bf16"], draft, kind)
        draft.rename(path)
    return paths


if __name__ == "__main__":
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    print(*gguf_files(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]).values(), sep="\n")

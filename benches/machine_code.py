"""Compiles the CUDA kernels with NVRTC, and reads their machine code. It needs no card.

    pip install --target /tmp/cuda nvidia-cuda-nvrtc nvidia-cuda-nvdisasm
    python3 benches/machine_code.py /tmp/cuda/nvidia/cu13

For each kernel it prints the registers, and the stack, which holds any spills. For one that uses tensor cores it
also counts the instructions of its inner loop; for attention, on the path of a tile in the middle of a split that
needs no mask. A loop within that one counts once, as do those that widen 8-bit keys and values.
With --weights, --latent or --scan it compiles the kernels for those instead of the others.
"""

import argparse
import ctypes
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

KERNELS = Path(__file__).parent.parent / "crates/baton-cuda/kernels"
DEFINES = {"PAGE_TOKENS": 16, "SPLIT_KEYS": 256, "MAX_TOP_LOGPROBS": 20, "MAX_STATE_WRITES": 4}
# DeepSeek V3's latents, and the scans of Qwen3.5 and of Granite 4.0-H.
LATENT = {"HEAD_SIZE": 512, "ROTATED_SIZE": 64}
SCANS = {"delta": {"KEY_SIZE": 128, "DELTA_RULE": 1}, "mamba": {"KEY_SIZE": 128}}
# The layouts of some published formats, as src/packed/layout.rs defines them.
WEIGHTS = {
    "int8": {"CODES": "INT8_CODES", "SCALES": "BF16_SCALES", "GROUP": 32},
    "fp8": {"CODES": "FP8_CODES", "SCALES": "NO_SCALES", "GROUP": 128},
    "fp8-blocks": {"CODES": "FP8_CODES", "SCALES": "BF16_SCALES", "GROUP": 128},
    "int4": {"CODES": "INT4_CODES", "SCALES": "BF16_SCALES", "GROUP": 32},
    "awq": {"CODES": "INT4_CODES", "SCALES": "BF16_SCALES_AND_OFFSETS", "GROUP": 128},
    "q4_k": {"CODES": "INT4_CODES", "SCALES": "BF16_SCALES_AND_OFFSETS", "GROUP": 32},
    "mxfp4": {"CODES": "FP4_CODES", "SCALES": "EXPONENT_SCALES", "GROUP": 32},
    "nvfp4": {"CODES": "FP4_CODES", "SCALES": "FP8_SCALES", "GROUP": 16},
    "iq4_nl": {
        "CODES": "TABLE_CODES",
        "SCALES": "BF16_SCALES",
        "GROUP": 32,
        "TABLE": "0xbfad9881,0xf6eaddcf,0x26190d01,0x71594535",
    },
}
MMA, SHARED_LOADS = "HMMA", ("LDSM", "LDS")
# A loop's usual iteration runs all of these instructions. A path that skips one is a special case.
WORK = (MMA, "LDGSTS", "FMUL", "STS")


@dataclass
class Instruction:
    name: str
    is_conditional: bool
    target: str | None


def compile_kernels(toolkit: Path, units: list[Path], options: list[str]) -> tuple[bytes, str]:
    """Returns the cubin and the compiler's log."""
    ctypes.CDLL(str(next(toolkit.glob("lib/libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(next(toolkit.glob("lib/libnvrtc.so.*"))))
    main = "".join(f'#include "{unit.name}"\n' for unit in units)
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), main.encode(), b"baton.cu", 0, None, None)
    words = [option.encode() for option in [*options, f"-I{units[0].parent}"]]
    status = nvrtc.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words))

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.raw

    log = fetch("ProgramLog").decode()
    if status != 0:
        raise SystemExit(log)
    return fetch("CUBIN"), log


def parse(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    """Returns one kernel's instructions, and the index at which each label stands."""
    code: list[Instruction] = []
    labels: dict[str, int] = {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(code)
        elif found := re.search(r"\*/\s+(@\S+ )?(\w+)([^;]*);", line):
            guard, name, operands = found.groups()
            target = re.search(r"\((\.L_\w+)\)", operands) if name == "BRA" else None
            is_conditional = bool(guard or re.search(r"\bU?[PR]\d", operands))
            code.append(Instruction(name, is_conditional, target[1] if target else None))
    return code, labels


def inner_loop(code: list[Instruction], labels: dict[str, int]) -> Counter[str]:
    """The shortest way round the loop that makes all of its products, copies and rescalings."""
    products = [index for index, instruction in enumerate(code) if instruction.name == MMA]
    jumps = [(labels[jump.target], index) for index, jump in enumerate(code) if jump.target]
    around = [(start, end) for start, end in jumps if start <= products[0] and end >= products[-1]]
    start, end = min(around, key=lambda loop: loop[1] - loop[0])

    def merit(path: Counter[str]) -> tuple[int, int]:
        return sum(path[name] for name in WORK), -path.total()

    best: dict[int, Counter[str]] = {start: Counter()}
    for index in filter(best.__contains__, range(start, end + 1)):
        instruction = code[index]
        path = best[index] + Counter([instruction.name])
        following = [labels[instruction.target]] if instruction.target else []
        if instruction.is_conditional or not instruction.target:
            following.append(index + 1)
        for reached in following:
            if reached > index and (reached not in best or merit(path) > merit(best[reached])):
                best[reached] = path
    return best[end] + Counter([code[end].name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("toolkit", type=Path, help="the folder with bin/nvdisasm and lib/libnvrtc.so.*")
    parser.add_argument("--capability", type=int, default=90)
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--kv-bits", type=int, choices=[8, 16], default=16)
    others = parser.add_mutually_exclusive_group()
    others.add_argument("--weights", choices=WEIGHTS)
    others.add_argument("--latent", action="store_true")
    others.add_argument("--scan", choices=SCANS)
    parser.add_argument("--kernels", type=Path, default=KERNELS, help="another version's kernels")
    parser.add_argument("--listing", type=Path, help="keeps the disassembly in this file")
    args = parser.parse_args()

    options = [
        f"--gpu-architecture=sm_{args.capability}",
        "--std=c++17",
        "--fmad=false",
        "--ptxas-options=-v",
    ]
    defines = {**DEFINES, "HEAD_SIZE": args.head_size, **WEIGHTS.get(args.weights, {})}
    defines |= LATENT if args.latent else SCANS.get(args.scan, {})
    if args.kv_bits == 8:
        defines["INT8_KV"] = 1
    options += [f"-D{name}={value}" for name, value in defines.items()]
    is_wanted = {"packed": args.weights, "latent": args.latent, "scan": args.scan, "adapters": False}
    usual = not any(is_wanted.values())
    units = [
        unit for unit in sorted(args.kernels.glob("*.cu")) if is_wanted.get(unit.stem.split("_")[0], usual)
    ]
    cubin, log = compile_kernels(args.toolkit, units, options)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        listing = subprocess.check_output(
            [args.toolkit / "bin/nvdisasm", "--print-code", file.name], text=True
        )
    if args.listing:
        args.listing.write_text(listing)

    usage = r"properties for (\w+)\n.*?(\d+) bytes stack frame.*\n.*Used (\d+) registers"
    for name, stack, registers in sorted(re.findall(usage, log)):
        line = f"{name:<16} {registers:>3} registers, {stack} bytes of stack"
        code, labels = parse(listing.split(f"\n.text.{name}:")[1].split("\n.text.")[0])
        if any(instruction.name == MMA for instruction in code):
            loop = inner_loop(code, labels)
            loads = sum(loop[load] for load in SHARED_LOADS)
            line += f"; {loop.total()} instructions for {loop[MMA]} mma: {loop.total() / loop[MMA]:.2f} each"
            line += f", of which {loads / loop[MMA]:.2f} load shared memory"
        print(line)


if __name__ == "__main__":
    main()

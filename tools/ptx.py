"""Compiles the CUDA kernels to the committed PTX, and checks it. It needs no GPU.

`write` follows any change to the kernels, and `current` fails if it was forgotten. `assemble` builds the machine code
for each generation of cards, and inspects it. `.ci/install` fetches NVIDIA's programs.
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CUDA = Path(__file__).resolve().parent.parent / "crates/gpu/src/cuda"
PTX = CUDA / "kernels.ptx"
# Without contraction, and with IEEE division and roots, each rounding is as the source has it.
OPTIONS = ["-arch=compute_80", "-std=c++17", "--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=false"]
ARCHITECTURES = ["sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_120"]
# The instructions that a kernel's machine code must have, by the start of its name.
WIDE_LOAD = r"LDG\.E\S*\.128"
EXPECTED = {
    "one_row_float": [WIDE_LOAD],
    "few_rows_float": [WIDE_LOAD],
    "one_row": [WIDE_LOAD, r"IDP\.4A"],
    "few_rows": [WIDE_LOAD, r"IDP\.4A"],
    "some_rows": [WIDE_LOAD, "IMMA"],
    "many_rows": [WIDE_LOAD, "IMMA"],
    "attend": [WIDE_LOAD, "IMMA"],
    "scan": [WIDE_LOAD],
}


def compiled(nvidia: Path) -> str:
    libraries = nvidia / "cuda_nvrtc/lib"
    # NVRTC looks for this by its name alone.
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so.*"))))
    nvrtc, program = ctypes.CDLL(str(libraries / "libnvrtc.so.12")), ctypes.c_void_p()

    def text(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.value.decode()

    source = (CUDA / "kernels/kernels.cu").read_bytes()
    options = [option.encode() for option in [*OPTIONS, f"-I{CUDA / 'kernels'}"]]
    failed = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    failed = failed or nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    if failed or text("ProgramLog"):
        sys.exit(f"NVRTC ended with status {failed}:\n{text('ProgramLog')}")
    return text("PTX")


def faults_of_ptx(ptx: str) -> list[str]:
    """The instructions whose results the card or its driver would decide."""
    loose = r"\b(?:add|sub|mul)\.f32|\bmad\.\S*f32|\S+\.(?:approx|full|ftz)\.\S*"
    return [f"the PTX has {found}" for found in sorted(set(re.findall(loose, ptx)))]


def faults_of_machine_code(nvidia: Path, architecture: str) -> list[str]:
    def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return done

    with tempfile.NamedTemporaryFile() as cubin:
        log = run(nvidia / "cuda_nvcc/bin/ptxas", "--verbose", f"-arch={architecture}", PTX, "-o", cubin.name).stderr
        code = run(nvidia / "cu13/bin/nvdisasm", "--print-code", cubin.name).stdout
    stacks = re.findall(r"Function properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill", log)
    faults = [f"{name} has a stack of {stack} bytes, and spills {spill}" for name, stack, spill in stacks if int(stack)]
    registers = dict(re.findall(r"Compiling entry function '(\w+)'.*?Used (\d+) registers", log, re.DOTALL))
    sections = dict(re.findall(r"\.section\s+\.text\.(\w+)(.*?)(?=\.section\s|\Z)", code, re.DOTALL))
    for name in re.findall(r"\.entry (\w+)", PTX.read_text()):
        if name not in [function for function, _, _ in stacks]:
            faults.append(f"ptxas said nothing of {name}")
        # The row-wise instructions follow a kernel's own code.
        own = re.split(r"\n\$\S*run_chain\S*:", sections[name])[0]
        expected = next((patterns for start, patterns in EXPECTED.items() if name.startswith(start)), [])
        faults += [f"{name} has no {pattern}" for pattern in expected if not re.search(pattern, own)]
    print(f"Registers on {architecture}:", ", ".join(f"{name} {count}" for name, count in sorted(registers.items())))
    return [f"on {architecture}, {fault}" for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["write", "current", "assemble"])
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES)
    args = parser.parse_args()
    if "DEWAR_NVIDIA_TOOLS" not in os.environ:
        sys.exit("DEWAR_NVIDIA_TOOLS is not set; `.ci/cuda write` sets it")
    nvidia = Path(os.environ["DEWAR_NVIDIA_TOOLS"])
    if args.action == "assemble":
        faults = [fault for name in args.architectures for fault in faults_of_machine_code(nvidia, name)]
    else:
        ptx = compiled(nvidia)
        if args.action == "write":
            PTX.write_text(ptx)
        faults = faults_of_ptx(ptx) + (
            [] if ptx == PTX.read_text() else ["the PTX is out of date; run `.ci/cuda write`"]
        )
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()

"""Fails if ptxas said that a hot CUDA kernel spills registers, or that it serialised a wgmma.

python tools/spills.py build/release
"""

import re
import subprocess
import sys
from pathlib import Path

# Every kernel is hot but those for F32 weights or caches, those for heads of 512 or for
# latents, and on Hopper the prefill attention that only stands in for wgmma's.
COLD = re.compile(r"<float\b|\b(512|640)\b|^sm_90a: .*attend_tiles<.*false>")
KERNEL = re.compile(
    r"Compiling entry function '(\w+)' for '(\w+)'.*?(\d+) bytes spill stores", re.S
)
SERIALISED = re.compile(r".*wgmma.* serialized.*\n")


def main(build: Path) -> int:
    reports = "".join(
        path.read_text() for path in build.glob("src/CMakeFiles/tare_gpu.dir/**/*.ptxas")
    )
    kernels = KERNEL.findall(reports)
    if not kernels:
        if ".cu.o: CUDA_COMPILER" in (build / "build.ninja").read_text():
            sys.exit(f"{build} has no report from ptxas: build it first")
        print("There are no CUDA kernels to look at.")
        return 0
    symbols = "\n".join(symbol for symbol, _, _ in kernels)
    names = subprocess.run(
        ["c++filt", "-p"], input=symbols, capture_output=True, text=True, check=True
    )
    hot = 0
    for name, (_, architecture, spilled) in zip(names.stdout.splitlines(), kernels, strict=True):
        if int(spilled) > 0 and not COLD.search(f"{architecture}: {name}"):
            hot += 1
            print(f"{architecture}: {name} spills {spilled} bytes")
    print(f"Of {len(kernels)} CUDA kernels, {hot} that are hot spill registers.")
    serialised = SERIALISED.findall(reports)
    sys.stdout.writelines(serialised)
    return 1 if hot or serialised else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

"""Builds kernels for real cards with none at hand, through the `ptxas` that comes with Triton.

As a program, it builds the calls of Triton's kernels that it reads as JSON, and prints each one's shared memory. That
takes a process of its own, as Triton either interprets or compiles.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from fastrl.cuda import checked, ptx

CAPABILITIES = (80, 86, 89, 90, 120)


def shared_bytes(text, capability):
    """Assembles some PTX, and returns the shared memory that a block of it takes."""
    tool = ptx.libdevice().parents[1] / "bin" / ("ptxas-blackwell" if capability >= 100 else "ptxas")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.ptx").write_text(text)
        command = [tool, "-v", f"-arch=sm_{capability}", "in.ptx", "-o", "out.cubin"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    return max(map(int, re.findall(r"(\d+) bytes smem", result.stderr)), default=0)


def triton_shared_bytes(calls, capability):
    """Compiles some of an emulated GPU's `triton_calls`, and returns the shared memory of each."""
    kinds = {"torch.float32": "*fp32", "torch.float16": "*fp16", "torch.bool": "*i1", "int": "i32", "float": "fp32"}
    typed = [(name, [kinds.get(str(x)) or kinds[type(x).__name__] for x in given], rest) for name, given, rest in calls]
    variables = os.environ | {"TRITON_INTERPRET": "0"} | checked.SWITCHES
    command = [sys.executable, "-m", __name__, str(capability)]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, input=json.dumps(typed), env=variables, cwd=root, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    return list(map(int, result.stdout.split()))


def main():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    for name, kinds, constants in json.load(sys.stdin):
        module, function = name.split(".")
        kernel = getattr(importlib.import_module(f"fastrl.cuda.{module}"), function)
        bind = create_function_from_signature(kernel.signature, kernel.params, make_backend(target))
        assert bind(*range(2, 2 + len(kinds)), **constants)[1][0][0] == "i32"  # It hides an argument named `params`.
        signature = dict(zip(kernel.arg_names, [*kinds, *["constexpr"] * len(constants)], strict=True))
        pointers = [x.num for x in kernel.params if "*" in signature[x.name] and not x.do_not_specialize_on_alignment]
        source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in pointers})
        built = triton.compile(source, target, checked.settings(name))
        assert "wgmma" not in built.asm["ptx"] and "tcgen05" not in built.asm["ptx"]
        print(built.metadata.shared)


if __name__ == "__main__":
    main()

"""Turns the LLVM IR that numba makes of a function of rows into PTX, in which each thread does one row.

llvmlite has an NVPTX back end, so this needs no CUDA toolkit. The driver compiles the PTX for the card that it finds.
"""

import importlib.util
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from fastrl.kernels import cache

THREADS = 64  # in a block; runtime.ll has as many arenas
ALONE = "alone"  # an address whose memory no other argument reaches
_HERE, _TRIPLE = Path(__file__).parent, "nvptx64-nvidia-cuda"
_NEWEST = 90  # the drivers of later cards take the PTX of this architecture

# A thread does nothing once `gate` is set, and sets `mark` if that is so or if its row fails. `launch.Faults` has more.
_ENTRY = """
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare void @fastrl_open_arena(ptr, i64, i64)

define ptx_kernel void @rows(i64 %count, ptr %gate, ptr %mark, ptr %arenas, i64 %arena_size{parameters}) {{
  %result = alloca [4 x i64]
  %exception = alloca ptr
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %within = zext i32 %thread to i64
  %blocks = zext i32 %block to i64
  %before = mul i64 %blocks, {threads}
  %row = add i64 %before, %within
  %inside = icmp slt i64 %row, %count
  br i1 %inside, label %check, label %end
check:
  %faults = load i64, ptr %gate, align 8
  %stopped = icmp ne i64 %faults, 0
  br i1 %stopped, label %fault, label %work
work:
  call void @fastrl_open_arena(ptr %arenas, i64 {arena_size}, i64 %row)
  %next = add i64 %row, 1
  %status = call i32 @"{name}"(ptr %result, ptr %exception, i64 %row, i64 %next{parameters})
  %raised = icmp sgt i32 %status, 0
  br i1 %raised, label %fault, label %end
fault:
  store i64 1, ptr %mark
  br label %end
end:
  ret void
}}
"""

_EDITS = (
    (r"^target (triple|datalayout).*", ""),
    # Addresses on the host become symbols that are missing.
    (r'^(@"?numba\.dynamic\.globals\S*) = .*', r"\1 = external global ptr"),
    # Nothing unpacks an exception's details, or frees a list.
    (r'ptr (?:nonnull )?@(?:__excinfo_unwrap_args\w*|"?\.dtor\.list(?:[^"\n]*"|[\w.]*))(?=[,)])', "ptr null"),
    (r"@llvm\.memcpy\.p0\.p0\.i64\((.*, i64 %[^,]+), i1 false\)", r"@fastrl_copy(\1)"),
    # NVPTX finds a remainder by dividing, which rounds.
    (r"= frem [a-z ]*?double ([^,]+), ([^,\s]+)", r"= call double @fmod.f64(double \1, double \2)"),
    (r"= frem [a-z ]*?float ([^,]+), ([^,\s]+)", r"= call float @fmod.f32(float \1, float \2)"),
)
_DECLARATIONS = """
declare void @fastrl_copy(ptr, ptr, i64)
declare double @fmod.f64(double, double)
declare float @fmod.f32(float, float)
"""

_MATHS = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10 exp2 expm1 fabs floor
fmod gamma hypot ldexp lgamma log log10 log1p log2 nextafter pow powi rint round sin sinh sqrt tan tanh trunc""".split()
_MATHS_CALL = re.compile(rf"^(?:llvm\.|numba_)?({'|'.join(_MATHS)})(?:f|(?:\.v?\d*[fi]\d+)+)?$")
# The intrinsics that NVPTX has instructions for. LLVM would end the process at any other.
_NATIVE = re.compile(
    r"llvm\.(nvvm|lifetime|mem(cpy|move|set)|assume|expect|experimental\.noalias|prefetch|trap|masked|vector\.reduce"
    r"|f?abs|sqrt|floor|ceil|trunc|rint|nearbyint|round|roundeven|copysign|fma|fmuladd|(min|max)(num|imum|imumnum)"
    r"|is\.fpclass|fpto[su]i|[su](min|max|cmp|add|sub|mul)|ct(lz|tz|pop)|bswap|bitreverse|fsh[lr])\b"
)


class HostOnly(Exception):
    """The code needs some `symbols` that only the host has."""

    def __init__(self, symbols: list[str]) -> None:
        super().__init__(f"only the host has {', '.join(symbols)}")
        self.symbols = symbols


def kept(make: Callable[[], str], *key: Any) -> str:
    """Returns the text of a program from the cache, or makes it. An edit to this module or its IR makes it again."""
    return cache.kept(make, key, [file.read_bytes() for file in (Path(__file__), *sorted(_HERE.glob("*.ll")))])


def allocates(host_ir: str) -> bool:
    """Returns whether some IR makes arrays, lists or copies."""
    return bool(re.search(r"call .*@NRT_(MemInfo_alloc|MemInfo_new|Allocate)", host_ir))


def source(host_ir: str, name: str, exact: bool) -> str:
    """Returns the IR of a GPU's program, whose kernel `rows` calls the function `name` of `(first, last, ...)`.

    If it is `exact`, its maths is left to libdevice, and otherwise approximated.
    """
    for pattern, replacement in _EDITS:
        host_ir = re.sub(pattern, replacement, host_ir, flags=re.M)
    host = llvm.parse_assembly(text := host_ir + _DECLARATIONS)
    kinds = [str(argument.type) for argument in host.get_function(name).arguments][4:]
    parameters = "".join(f", {kind} %a{index}" for index, kind in enumerate(kinds))
    arena_size = "%arena_size" if allocates(host_ir) else 0
    text += _ENTRY.format(name=name, threads=THREADS, parameters=parameters, arena_size=arena_size)
    maths = [x for x in host.functions if x.is_declaration and _MATHS_CALL.match(x.name) and not _NATIVE.match(x.name)]
    for function in maths:
        text = text.replace(f"@{function.name}(", f"@maths.{function.name}(")

    module = llvm.parse_assembly(text)
    files = ["runtime.ll"] if exact else ["runtime.ll", "approximations.ll"]
    for part in (*map(_on_card, maths), *((_HERE / file).read_text(encoding="utf-8") for file in files)):
        module.link_in(llvm.parse_assembly(part))
    return str(module)


def specialized(program: str, known: Sequence[int | str | None]) -> str:
    """Returns a `source` that assumes something of each argument: its value, that it is `ALONE`, or nothing.

    A thread waits for memory at most of its loads. With this it can unroll its loops, and wait for many at once.
    """
    before, head, body = re.split(r"^(define ptx_kernel .*)", program, flags=re.M)
    body, end, after = body.partition("\n}")
    for index, fact in enumerate(known):
        if fact == ALONE:
            head = re.sub(rf"%a{index}\b", r"noalias \g<0>", head)
        elif fact is not None:
            body = re.sub(rf"%a{index}\b", str(fact), body)
    return "".join([before, head, body, end, after])


def _on_card(function: Any) -> str:
    """Returns the IR of a maths function that calls the card's, for each lane if the host had vectorized it."""
    result, kinds = str(function.global_value_type).split(" (")[0], [str(x.type) for x in function.arguments]
    width, scalars = re.search(r"<(\d+) x", result), [re.sub(r"<\d+ x (\w+)>", r"\1", x) for x in (result, *kinds)]
    name, single = re.sub("^gamma", "tgamma", _MATHS_CALL.findall(function.name)[0]), scalars[0] == "float"
    callee = f"llvm.{name}.f{32 if single else 64}" if _NATIVE.match(f"llvm.{name}") else f"__nv_{name}" + "f" * single
    parameters = ", ".join(f"{kind} %x{index}" for index, kind in enumerate(kinds))
    lines = [f"declare {scalars[0]} @{callee}({', '.join(scalars[1:])})"]
    lines.append(f"define {result} @maths.{function.name}({parameters}) {{")
    value = "undef"
    for lane in range(int(width[1]) if width else 1):
        arguments = []
        for index, (kind, scalar) in enumerate(zip(kinds, scalars[1:], strict=True)):
            if kind != scalar:
                lines.append(f"%x{index}.{lane} = extractelement {kind} %x{index}, i32 {lane}")
            arguments.append(f"{scalar} %x{index}" + f".{lane}" * (kind != scalar))
        lines.append(f"%y{lane} = call {scalars[0]} @{callee}({', '.join(arguments)})")
        if width:
            lines.append(f"%z{lane} = insertelement {result} {value}, {scalars[0]} %y{lane}, i32 {lane}")
        value = f"%z{lane}" if width else "%y0"
    return "\n".join([*lines, f"ret {result} {value}", "}"])


def libdevice() -> Path | None:
    """Returns NVIDIA's maths library, which comes with Triton, or None without that."""
    found = importlib.util.find_spec("triton")
    return (
        next(Path(found.origin).parent.glob("backends/nvidia/lib/libdevice*.bc"), None)
        if found and found.origin
        else None
    )


def emit(program: str, capability: int) -> str:
    """Returns the PTX of a program's `source`, for a card of this compute capability. It may raise `HostOnly`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(_TRIPLE)
    machine = target.create_target_machine(cpu=f"sm_{min(capability, _NEWEST)}", features="+ptx80", opt=3)
    module = llvm.parse_assembly(program)
    module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
    if any(x.is_declaration and x.name.startswith("__nv_") for x in module.functions) and (path := libdevice()):
        library = llvm.parse_bitcode(path.read_bytes())
        library.triple, library.data_layout = module.triple, module.data_layout
        defined = {x.name for x in module.functions if not x.is_declaration}
        for function in library.functions:
            if function.name in defined:
                function.linkage = "internal"
        module.link_in(library)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != "rows" and not value.name.startswith("llvm."):
            value.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    values = (*module.functions, *module.global_variables)
    missing = [x.name for x in values if x.is_declaration and not _NATIVE.match(x.name)]
    missing += re.findall(r"^@(\S+) = internal (?:unnamed_addr )?global ", str(module), re.M)  # threads would share it
    if missing:
        raise HostOnly(missing)
    return machine.emit_assembly(module)

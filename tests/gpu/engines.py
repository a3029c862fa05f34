"""Two ways to run GPU kernels without a card."""

import ctypes
import itertools
import math
import re
import threading
from types import SimpleNamespace

import numpy as np
from llvmlite import binding as llvm

from rayloom.kernels import ptx
from rayloom.kernels.items import ArrayKind, TupleKind
from tests.gpu.pretend import CAPABILITY, STREAM

# What NVVM's libdevice and a card would supply. The registers are globals, since threads take turns.
_REGISTERS = ("tid", "ctaid", "ntid")
_MATH = {"exp", "sqrt", "floor", "ceil", "fabs", "sin", "cos", "log", "acos"}
_PAIRS = {"fminf": "call float @llvm.minnum.f32(float %a, float %b)", "fast_fdividef": "fdiv float %a, %b"}
_PAIRS |= {name: _PAIRS["fminf"].replace("minnum", own) for name, own in [("fmaxf", "maxnum"), ("atan2f", "atan2")]}


def _supplied(name):
    if register := re.fullmatch(r"host\.(\w+)\.x", name):
        return f"define i32 @{name}() {{\n%r = load i32, ptr @{register[1]}\nret i32 %r\n}}"
    short = name.removeprefix("__nv_")
    if short in _PAIRS:
        return f"define float @{name}(float %a, float %b) {{\n%r = {_PAIRS[short]}\nret float %r\n}}"
    function = short.removeprefix("fast_").removesuffix("f")
    assert short.endswith("f") and function in _MATH, f"Nothing stands in for {name} on the host."
    return f"define float @{name}(float %a) {{\n%r = call float @llvm.{function}.f32(float %a)\nret float %r\n}}"


def _grid_loop(entry):
    """`grid(parameters, blocks, threads)`, which reads the parameters as the driver does: from a list of pointers."""
    kinds = [str(argument.type) for argument in entry.arguments]
    loads = "\n".join(
        f"%a{n} = getelementptr ptr, ptr %list, i32 {n}\n%p{n} = load ptr, ptr %a{n}\n%v{n} = load {kind}, ptr %p{n}"
        for n, kind in enumerate(kinds)
    )
    arguments = ", ".join(f"{kind} %v{n}" for n, kind in enumerate(kinds))
    return f"""
        declare void @{entry.name}({", ".join(kinds)})
        define void @grid(ptr %list, i32 %blocks, i32 %threads) {{
        start:
            {loads}
            store i32 %threads, ptr @ntid
            %all = mul i32 %blocks, %threads
            br label %next
        next:
            %left = phi i32 [%all, %start], [%i, %next]
            %i = sub i32 %left, 1  ; Backwards, since no kernel may count on an order.
            %thread = urem i32 %i, %threads
            %block = udiv i32 %i, %threads
            store i32 %thread, ptr @tid
            store i32 %block, ptr @ctaid
            call void @{entry.name}({arguments})
            %done = icmp eq i32 %i, 0
            br i1 %done, label %end, label %next
        end:
            ret void
        }}"""


def _for_the_host(sources):
    """The very code that numba-cuda gave to NVVM, compiled for this processor instead."""
    module = llvm.parse_assembly("")
    for source in dict.fromkeys(sources):
        source = re.sub(r"^(target |!nvvm|@\"?llvm\.used).*", "", source, flags=re.MULTILINE)
        source = source.replace("llvm.nvvm.read.ptx.sreg.", "host.").replace("define ", "define weak_odr ")
        module.link_in(llvm.parse_assembly(re.sub(r"weak_odr (linkonce_odr|internal) ", "weak_odr ", source)))
    [entry] = [function for function in module.functions if "entry_point" in function.name]
    missing = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    parts = [*(f"@{name} = global i32 0" for name in _REGISTERS), *map(_supplied, missing), _grid_loop(entry)]
    module.link_in(llvm.parse_assembly("\n".join(parts)))
    machine = llvm.Target.from_default_triple().create_target_machine(opt=1)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for function in module.functions:
        if not function.is_declaration and function.name != "grid":
            function.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    grid = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)(engine.get_function_address("grid"))
    return SimpleNamespace(engine=engine, grid=grid)


class HostDriver:
    """Stands in for `cuda.bindings.driver`. Each kernel is compiled to PTX and machine code as for a real card."""

    CUdevice_attribute = SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=1
    )

    def __init__(self):
        self.ptx, self.launches = {}, []  # By name; the names, in order.
        self._latest, self._turn, self._thread = None, threading.Lock(), threading.local()

    def spying_on(self, compile_ir):
        def spy(sources, **options):
            self._latest = sources, compile_ir(sources, **options)
            return self._latest[1]

        return spy

    def cuDeviceGet(self, card):
        return 0, card

    cuDevicePrimaryCtxRetain = cuDeviceGet

    def cuDeviceGetAttribute(self, attribute, card):
        return 0, CAPABILITY[attribute]

    def cuCtxPushCurrent(self, context):
        self._thread.current = True
        return (0,)

    def cuCtxPopCurrent(self):
        del self._thread.current
        return 0, None

    def cuModuleLoadData(self, address):
        assert self._thread.current and ctypes.string_at(address, 4) == b"\x7fELF"
        return 0, self._latest

    def cuModuleGetFunction(self, module, name):
        function = _for_the_host(module[0])
        function.name, self.ptx[name.decode()] = name.decode(), module[1].decode()
        return 0, function

    def cuLaunchKernel(self, function, blocks, high, deep, threads, *rest):
        *shape, shared, stream, parameters, extra = rest
        assert self._thread.current and blocks > 0 and stream == STREAM
        assert (high, deep, *shape, shared, extra) == (1, 1, 1, 1, 0, 0)
        self.launches.append(function.name)
        with self._turn:
            function.grid(parameters, blocks, threads)
        return (0,)


def simulated(kernel, kind, words):
    """Run a launch in Numba's simulator, which is Python with NumPy's own checks of every index."""
    from numba.cuda import simulator

    def quietly(*arguments):
        with np.errstate(all="ignore"):  # The hash overflows, and rays along an axis divide by zero.
            kernel.function(*arguments)

    count, arguments = _rebuilt(kind, iter(words))
    simulator.jit(ptx.entry_point(quietly))[count + 1, 1](count, arguments)


def _rebuilt(kind, words):
    if isinstance(kind, TupleKind):
        return getattr(kind.container, "_make", tuple)([_rebuilt(part, words) for part in kind.parts])
    if not isinstance(kind, ArrayKind):
        return np.float32(next(words)) if kind is float else next(words)
    *_, address = itertools.islice(words, 5)
    shape, strides = (tuple(itertools.islice(words, kind.dimensions)) for _ in range(2))
    size = math.prod(shape) * kind.dtype.itemsize
    memory = (ctypes.c_char * size).from_address(address) if size else bytearray()
    array = np.ndarray(shape, kind.dtype, memory, strides=strides if size else None)
    array.flags.writeable = not kind.constant
    return array.view(np.recarray) if kind.dtype.names else array

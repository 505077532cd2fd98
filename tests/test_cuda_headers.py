"""kiln declares what it uses of CUDA by itself. Here that is held against NVIDIA's header, and its oldest compiler."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

from kit import KILN, ROOT

[NVIDIA] = map(Path, importlib.util.find_spec("nvidia").submodule_search_locations)
DRIVER = ROOT / "src" / "cuda" / "device" / "driver.h"
CONSTANTS = {
    "CUDA_UNTIMED_EVENT": "CU_EVENT_DISABLE_TIMING",
    "CUDA_OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
    "CUDA_CLOCK": "CU_DEVICE_ATTRIBUTE_CLOCK_RATE",
    "CUDA_MULTIPROCESSORS": "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
    "CUDA_MEMORY_CLOCK": "CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE",
    "CUDA_BUS_WIDTH": "CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH",
    "CUDA_MAJOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
    "CUDA_MINOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    "CUDA_MAX_DYNAMIC_SHARED": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
    "CUDA_DEPENDENT_LAUNCH": "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
    "CUDA_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
    "CUDA_CAPTURE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
}
STRUCTURES = {
    ("TensorMap", "CUtensorMap"): {},
    ("LaunchAttribute", "CUlaunchAttribute"): {"value": "value"},
    ("LaunchConfig", "CUlaunchConfig"): {
        "shared_bytes": "sharedMemBytes",
        "stream": "hStream",
        "attribute_count": "numAttrs",
    },
    ("KernelNode", "CUDA_KERNEL_NODE_PARAMS_v1"): {"shared_bytes": "sharedMemBytes", "arguments": "kernelParams"},
}


def compile_with_headers(lines, *flags):
    """The internal macro declares every version of each function under its own symbol."""
    text = '#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>\n#include "cuda/device/driver.h"\n' + "\n".join(
        lines
    )
    folders = [f"-I{folder}" for folder in (ROOT / "src", ROOT / "include", NVIDIA / "cu13" / "include")]
    done = subprocess.run(["cc", *folders, *flags, "-xc", "-"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_drivers_declarations_are_nvidias():
    assert set(re.findall(r"(CUDA_\w+) =", DRIVER.read_text())) == CONSTANTS.keys()
    equal = [(f"(int){ours}", f"(int){theirs}") for ours, theirs in CONSTANTS.items()]
    for (ours, theirs), fields in STRUCTURES.items():
        equal += [(f"sizeof({ours})", f"sizeof({theirs})")]
        equal += [(f"offsetof({ours}, {a})", f"offsetof({theirs}, {b})") for a, b in fields.items()]
    header, functions = compile_with_headers([], "-E"), re.findall(r"X\(\w+, (cu\w+), ([^)]*)\)", DRIVER.read_text())
    assert len(functions) > 30
    for symbol, ours in functions:
        theirs = re.search(rf"CUresult +{symbol}\s*\(([^)]*)\)", header)[1]
        for a, b in zip(ours.replace("\\", "").split(","), theirs.split(","), strict=True):
            equal.append((f"sizeof({a})", "sizeof({})".format(re.sub(r"\w+\s*$", "", b))))
    compile_with_headers([f'_Static_assert({a} == {b}, "");' for a, b in equal], "-fsyntax-only")


def test_the_kernels_for_an_rtx_3090_compile_with_nvrtc_12_4(tmp_path):
    env = {
        "KILN_NVRTC": NVIDIA / "cuda_nvrtc" / "lib" / "libnvrtc.so.12",
        "KILN_TEST_DEVICE": "sm_86",
        "KILN_CACHE_DIR": tmp_path,  # a new one, so that this compiler sees each kernel, and only once
    }
    subprocess.run([Path(KILN).with_name("test_kernels")], env=os.environ | env, check=True)

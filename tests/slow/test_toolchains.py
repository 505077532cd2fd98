"""kiln builds with other compilers and for other processors, and its unit tests pass there."""

import subprocess

import numpy as np

from kit import ROOT, SMALL, SMALL_DATA, assert_close, referee


def call(*words):
    subprocess.run(words, cwd=ROOT, check=True)


def build(folder, *settings):
    call("cmake", "-S", ".", "-B", folder, "-G", "Ninja", "-DKILN_WERROR=ON", *settings)
    call("cmake", "--build", folder, "--target", "all", "unit_tests")


def check_a_model(folder, *command):
    call(*command, "run", SMALL, "--data", SMALL_DATA, "--device", "cpu", "-o", folder)
    assert_close(dict(np.load(folder / "small.npz")), referee(SMALL, {"x": np.load(SMALL_DATA)}))


def test_clang(tmp_path):
    call("tools/install-packages", "build", "clang")
    build("build/clang", "-DCMAKE_C_COMPILER=clang")
    call("ctest", "--test-dir", "build/clang", "--output-on-failure", "--exclude-regex", "compile")
    check_a_model(tmp_path, "build/clang/kiln")


def test_arm_under_qemu(tmp_path):
    """The tests that compile kernels are left out, since there is no NVRTC for Arm here."""
    sysroot = ROOT / "build" / "arm" / "sysroot"
    call("tools/install-packages", "build", "arm")
    call("tools/arm-sysroot", sysroot)
    build("build/arm", "--toolchain", "cmake/toolchains/aarch64.cmake", f"-DCMAKE_SYSROOT={sysroot}")
    call("ctest", "--test-dir", "build/arm", "--output-on-failure", "--exclude-regex", "compile|streams")
    check_a_model(tmp_path, "qemu-aarch64", "-L", sysroot, "build/arm/kiln")

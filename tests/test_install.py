"""The installed library, as another project finds it."""

import os
import subprocess
from pathlib import Path

import pytest

from kit import KILN, PROVIDER, ROOT, SMALL

EXAMPLE = ROOT / "examples" / "classify.c"


def shell(command, folder, **env):
    done = subprocess.run(["bash", "-ec", command], cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    shell(f"cmake --install {Path(KILN).parent} --prefix {folder}", ROOT)
    return folder


def test_the_example_builds_with_pkg_config(prefix, tmp_path):
    [found] = prefix.rglob("pkgconfig")
    command = f"cc -Wall -Werror {EXAMPLE} $(pkg-config --cflags --libs kiln) && ./a.out {SMALL}"
    assert "is the largest" in shell(command, tmp_path, PKG_CONFIG_PATH=found, LD_LIBRARY_PATH=found.parent)


def test_the_example_builds_with_cmake(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(user C)\nfind_package(kiln 0.1 REQUIRED)\n"
        f"add_executable(classify {EXAMPLE})\ntarget_link_libraries(classify kiln::kiln)\n"
    )
    command = f"cmake -G Ninja -B b -DCMAKE_PREFIX_PATH={prefix} && cmake --build b && b/classify {SMALL}"
    assert "is the largest" in shell(command, tmp_path)


def test_the_command_its_man_page_and_its_completion(prefix, tmp_path):
    shell(f"{prefix}/bin/kiln tune {SMALL} --routes=-fuse=off --trial-time 0 --device cpu -o engine", tmp_path)
    assert "calibrator" in (prefix / "share/man/man1/kiln.1").read_text()

    def completions(*words):
        command = f"source {prefix}/share/bash-completion/completions/kiln; COMP_WORDS=(kiln {' '.join(words)}); "
        command += f"COMP_CWORD={len(words)}; $(complete -p kiln | awk '{{print $(NF-1)}}') kiln {words[-1]} "
        command += f"{('kiln', *words)[-2]} || true; echo ${{COMPREPLY[@]}}"
        return shell(command, tmp_path, PATH=f"{prefix}/bin:{os.environ['PATH']}").split()

    assert completions("qu") == ["quantize"]
    assert completions("build", "--prec") == ["--precision"]
    assert completions("build", "--precision", "fp") == ["fp32", "fp16", "fp8"]


def test_the_plug_ins_find_the_installed_library_and_export_only_their_entry_points(prefix):
    [library], [backend] = prefix.rglob("libkiln.so.0"), prefix.rglob("backends/kiln/libtriton_kiln.so")
    calls = "Initialize GetBackendAttribute ModelInitialize ModelFinalize"
    calls += " ModelInstanceInitialize ModelInstanceFinalize ModelInstanceExecute"
    entry_points = {backend: {f"TRITONBACKEND_{name}" for name in calls.split()}}
    if PROVIDER.exists():
        entry_points[library.with_name(PROVIDER.name)] = {"CreateEpFactories", "ReleaseEpFactory"}
    for plugin, names in entry_points.items():
        assert set(shell(f"nm -D --defined-only --format=just-symbols {plugin}", prefix).split()) == names
        assert Path(shell(f"ldd {plugin} | awk '/libkiln/ {{ print $3 }}'", prefix).strip()).samefile(library)

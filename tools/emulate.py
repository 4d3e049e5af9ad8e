"""Test the CPU kernels on processors that qemu-user emulates: two ARM ones, and two older x86 ones.

For ARM this unpacks Debian's arm64 Python under build/, without installing it, and cross-compiles
the engine for it. It needs an x86-64 Debian with cmake, g++-aarch64-linux-gnu and qemu-user.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qnet.machine import usable_cores

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "arm64"
SYSTEM, SITE, PYTHON = BUILD / "system", BUILD / "site", BUILD / "python"

# The sets that each processor must find, and which of the tests it runs.
PROCESSORS = {
    "cortex-a53": ("neon portable", "neon or largest or stem"),
    "cortex-a76": ("neondot neon portable", "neondot"),
    "Nehalem": ("portable", "stem"),
    "Haswell": ("avx2 portable", "stem and avx2"),
}


def call(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def unpack_python() -> None:
    """apt gets lists and a status of its own, so the machine's packages stay as they are."""
    state = BUILD / "apt"
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Debug::NoLocking": 1,
        "Dir::Cache": state,
        "Dir::State::Lists": state / "lists",
        "Dir::State::status": state / "status",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    call(*apt, "update")
    packages = "python3-minimal", "libpython3-dev", "libstdc++6"
    call(*apt, "install", "--download-only", "--no-install-recommends", *packages)
    for package in state.glob("archives/*.deb"):
        call("dpkg", "--extract", package, SYSTEM)
    PYTHON.write_text(
        f'#!/bin/sh\nexec qemu-aarch64 -L "{SYSTEM}" "{SYSTEM}/usr/bin/python3" "$@"\n'
    )
    PYTHON.chmod(0o755)


def install_wheels() -> None:
    version = call(PYTHON, "-c", "import sysconfig; print(sysconfig.get_python_version())")
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_27", "_2_28")]
    options = "--only-binary=:all:", f"--python-version={version}", f"--target={SITE}", *platforms
    wheels = "nanobind", "numpy", "pillow", "pytest", "safetensors"
    pip = sys.executable, "-m", "pip", "install", "--quiet"
    call(*pip, "--constraint", ROOT / "constraints.txt", *options, *wheels)


def cross_compile() -> None:
    (headers,) = SYSTEM.glob("usr/include/python3.*")
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CMAKE_CXX_FLAGS": f'-idirafter "{SYSTEM}/usr/include"',
        "CMAKE_INSTALL_PREFIX": SITE,
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "Python_EXECUTABLE": PYTHON,
        "Python_INCLUDE_DIR": headers,
        "nanobind_DIR": SITE / "nanobind" / "cmake",
    }
    shutil.rmtree(SITE / "qnet", ignore_errors=True)
    shutil.copytree(ROOT / "qnet", SITE / "qnet")
    folder = BUILD / "cmake"
    call("cmake", "-S", ROOT, "-B", folder, *(f"-D{name}={v}" for name, v in options.items()))
    call("cmake", "--build", folder, "--target", "install", "--parallel", str(usable_cores()))


def passes_on(processor: str) -> bool:
    expected, selection = PROCESSORS[processor]
    is_arm = processor.startswith("cortex")
    python: list[str | Path] = [PYTHON] if is_arm else ["qemu-x86_64", sys.executable]
    path = os.pathsep.join(map(str, (SITE, ROOT) if is_arm else (ROOT,)))
    environment = os.environ | {"QEMU_CPU": processor, "PYTHONPATH": path}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment.pop("OPENBLAS_CORETYPE", None)  # It would name the real processor.

    def run(*arguments: str) -> subprocess.CompletedProcess[str]:
        command = [*python, "-P", *arguments]
        return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)

    found = run("-c", "from qnet.runtime.cpu import instruction_sets as f; print(*f())")
    if found.stdout.strip() != expected:
        print(f"{processor} should find {expected}, not: {found.stdout}{found.stderr}")
        return False
    options = "-q", "--confcutdir=tests/runtime", "-pno:cacheprovider", "-opythonpath="
    tests = run("-m", "pytest", *options, "-k", selection, "tests/runtime/test_kernels.py")
    report = tests.stdout + tests.stderr if tests.returncode else tests.stdout.splitlines()[-1]
    print(f"{processor} ({expected}): {report}", flush=True)
    return tests.returncode == 0


if __name__ == "__main__":
    if not PYTHON.exists():
        unpack_python()
    if not SITE.exists():
        install_wheels()
    cross_compile()
    with ThreadPoolExecutor(usable_cores()) as pool:
        sys.exit(not all(list(pool.map(passes_on, PROCESSORS))))

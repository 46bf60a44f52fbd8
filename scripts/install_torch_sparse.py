"""Install torch-scatter and torch-sparse, built for this interpreter's torch.

PyPI has only their source and a build takes ten minutes or more on one core, so their libraries
are built side by side. A build for the CPU optimises only the sparse product, which is all that the
tests and benchmarks multiply with. The wheels are kept in a cache outside the checkout, one folder
for each combination of Python, torch and device.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.utils.cpp_extension import CUDA_HOME, include_paths

PACKAGES = {"torch_scatter": "2.1.2", "torch_sparse": "0.6.18"}
JOB_BYTES = 3 * 2**30  # of memory, for one compiler
# Builds every n-th library of a package. Threads in one process would share a build.ninja, or a
# compiler object that torch swaps nvcc into.
BUILD_SHARE = """
import runpy, setuptools, sys
share, shares = map(int, sys.argv[1:3])
shortcuts, setup = sys.argv[3:], setuptools.setup

def setup_share(ext_modules, **rest):
    for each in ext_modules:
        if "_spmm_" not in each.name:
            each.extra_compile_args["cxx"] += shortcuts
    setup(ext_modules=sorted(ext_modules, key=lambda each: each.name)[share::shares], **rest)

setuptools.setup = setup_share
sys.argv = ["setup.py", "build_ext", "--build-temp", f"build/share{share}"]
sys.argv += ["build_py"] if share == 0 else []
runpy.run_path("setup.py", run_name="__main__")
"""


def pip(*arguments: str | Path, **environment: str) -> None:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]
    if status := subprocess.run(command, env={**os.environ, **environment}).returncode:
        sys.exit(f"pip {arguments[0]} failed with status {status}; its reason is above.")


def why_no_cuda() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of it."
    if CUDA_HOME is None:
        return f"nvcc was not found. Install CUDA toolkit {torch.version.cuda}, or set CUDA_HOME."
    if not (torch.cuda.is_available() or os.environ.get("TORCH_CUDA_ARCH_LIST")):
        return "torch sees no GPU. Name the one to build for, as in TORCH_CUDA_ARCH_LIST=9.0."
    return None


def wheel_cache(for_cuda: bool) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    device = "cpu"
    if for_cuda:
        visible = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
        architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or str(sorted(visible))
        device = "sm" + "_".join(re.findall(r"\w+", architectures))
    build = f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}-torch{torch.__version__}"
    return root / "sparselayers" / "wheels" / f"{build}-{device}"


def fetch(folder: Path) -> None:
    pins = [f"{name}=={version}" for name, version in PACKAGES.items()]
    pip(
        "download", "--no-build-isolation", "--no-deps", "--no-binary", ":all:", "-d", folder, *pins
    )


def unpacked(release: str, sources: Path, folder: Path) -> Path:
    if not (archive := sources / f"{release}.tar.gz").is_file():
        sys.exit(f"{archive} is missing. Fetch it first with --fetch {sources}.")
    subprocess.run(["tar", "-xzf", archive, "-C", folder], check=True)
    return folder / release


def job_count() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(min(cores, memory // JOB_BYTES), 1)


def shortcut_flags(folder: Path) -> list[str]:
    """No optimisation, and torch's headers precompiled, since each source file includes them.

    GCC uses the precompiled ones if these flags are the build's, and otherwise warns.
    """
    header = folder / "precompiled.h"
    header.write_text("#include <torch/torch.h>\n#include <torch/script.h>\n", encoding="utf-8")
    shared = ["-O0", "-std=c++20", "-DNDEBUG"]
    flags = [
        *shared,
        "-fPIC",
        "-fopenmp",
        "-DAT_PARALLEL_OPENMP",
        "-DTORCH_API_INCLUDE_EXTENSION_H",
    ]
    flags += [f"-I{path}" for path in (*include_paths(), sysconfig.get_path("include"))]
    subprocess.run(["g++", *flags, "-x", "c++-header", header], check=True)
    return [*shared, "-Winvalid-pch", "-include", str(header)]


def build_wheels(trees: list[Path], cache: Path, for_cuda: bool) -> None:
    is_plain_gcc = sys.platform == "linux" and not for_cuda and "CXX" not in os.environ
    shortcuts = shortcut_flags(trees[0].parent) if is_plain_gcc else []
    # Debug information doubles the compile time and is stripped when linking.
    environment = {name: f"{os.environ.get(name, '')} -g0" for name in ("CFLAGS", "CXXFLAGS")}
    # The CUDA libraries hold the CPU kernels too, and by default both sets are built.
    environment["FORCE_ONLY_CUDA" if for_cuda else "FORCE_ONLY_CPU"] = "1"
    environment["MAX_JOBS"] = "1"  # ninja's own

    def build_share(tree: Path, share: int, shares: int) -> int:
        command = [sys.executable, "-c", BUILD_SHARE, str(share), str(shares), *shortcuts]
        return subprocess.run(command, cwd=tree, env={**os.environ, **environment}).returncode

    jobs = job_count()
    counts = {tree: min(jobs, len(list(tree.glob("csrc/*.cpp")))) for tree in trees}
    shares = [(tree, share, count) for tree, count in counts.items() for share in range(count)]
    with ThreadPoolExecutor(jobs) as pool:
        if any(list(pool.map(lambda each: build_share(*each), shares))):
            sys.exit("The build failed; its reason is above.")
    for tree in trees:
        with (tree / "setup.cfg").open("a", encoding="utf-8") as settings:
            settings.write("\n[bdist_wheel]\nskip_build = 1\n")
    # pip's own cache would hand back a wheel built for another torch.
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
    pip("wheel", *options, "--wheel-dir", cache, *trees, **environment)


def cached_wheels(sources: Path | None, for_cuda: bool) -> list[Path]:
    cache, releases = wheel_cache(for_cuda), ["-".join(each) for each in PACKAGES.items()]
    if missing := [release for release in releases if not any(cache.glob(f"{release}-*.whl"))]:
        with tempfile.TemporaryDirectory() as name:
            if sources is None:
                fetch(sources := Path(name))
            build_wheels([unpacked(each, sources, Path(name)) for each in missing], cache, for_cuda)
    return [next(cache.glob(f"{release}-*.whl")) for release in releases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fetch", type=Path, metavar="DIR", help="only download the archives")
    parser.add_argument("--sources", type=Path, metavar="DIR", help="build offline from archives")
    parser.add_argument("--cuda", action="store_true", help="fail rather than build for CPU only")
    options = parser.parse_args()
    if options.fetch:
        fetch(options.fetch)
        return
    if obstacle := why_no_cuda():
        if options.cuda:
            sys.exit(f"Cannot build for CUDA: {obstacle}")
        print(f"Installing for the CPU only: {obstacle}", flush=True)
    wheels = cached_wheels(options.sources, not obstacle)
    pip("install", "--quiet", "--no-deps", "--no-index", "--force-reinstall", *wheels)


if __name__ == "__main__":
    main()

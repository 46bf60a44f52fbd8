"""Install the package as a user would, outside the checkout, and run the README's example."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
Result = subprocess.CompletedProcess[str]
WAYS = ("wheel", "sdist", "git", "no-compiler")
REPORT = (
    "\nfrom sparselayers.ops.backends import native; print('kernels:', native.instruction_set())"
)


def attempt(*command: str | Path, cwd: Path, **environment: str) -> Result:
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=inherited | environment,
        capture_output=True,
        text=True,
    )


def run(*command: str | Path, cwd: Path, **environment: str) -> Result:
    result = attempt(*command, cwd=cwd, **environment)
    if result.returncode:
        sys.exit(f"{result.args} failed:\n{result.stdout}\n{result.stderr}")
    return result


def source_of(way: str, folder: Path) -> str | Path:
    if way == "git":
        return f"git+{ROOT.as_uri()}"
    # With no option the wheel is built from the source archive, which checks both.
    only_archive = [] if way == "wheel" else ["--sdist"]
    run(sys.executable, "-m", "build", *only_archive, "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*-py3-none-*.whl" if way == "wheel" else "*.tar.gz"))


def check_kernels_can_be_required(source: str | Path, folder: Path, broken: dict[str, str]) -> None:
    """Wheels for release are built this way, and must not come out without kernels."""
    command = (sys.executable, "-m", "pip", "wheel", "--no-deps", source)
    result = attempt(*command, cwd=folder, SPARSELAYERS_REQUIRE_KERNELS="1", **broken)
    if not result.returncode or "CMake configuration failed" not in result.stdout + result.stderr:
        sys.exit(f"expected the build to fail for want of a compiler:\n{result.stderr}")


def check(way: str, environment: Path, folder: Path) -> None:
    python = environment / "bin/python"
    compiler = {"CXX": str(folder / "no-such-compiler")} if way == "no-compiler" else {}
    pins = ("--constraint", ROOT / "requirements/demo.txt")
    source = source_of(way, folder)
    if compiler:
        check_kernels_can_be_required(source, folder, compiler)
    run(python, "-m", "pip", "install", "--no-compile", *pins, source, cwd=folder, **compiler)
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[0]
    result = run(python, "-c", example + REPORT, cwd=folder)
    run(environment / "bin/sparselayers", "--help" if compiler else "doctor", cwd=folder)
    kernels, warnings = result.stdout.split()[-1], result.stderr.count("slow path")
    if (kernels == "None", warnings) != ((True, 1) if compiler else (False, 0)):
        sys.exit(f"{way}: kernels {kernels}, with {warnings} warnings:\n{result.stderr}")
    run(python, "-m", "pip", "uninstall", "--yes", "sparselayers", cwd=folder)
    print(f"{way}: the example ran on {'the slow path' if compiler else kernels}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["wheel", "no-compiler"])
    ways = parser.parse_args().ways
    # The first way installs the dependencies, which take longest, and the others keep them.
    with tempfile.TemporaryDirectory() as environment:
        run(sys.executable, "-m", "venv", environment, cwd=ROOT)
        for way in ways:
            with tempfile.TemporaryDirectory() as folder:
                check(way, Path(environment), Path(folder))


if __name__ == "__main__":
    main()

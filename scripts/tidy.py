"""Runs clang-tidy on each compiled file that is or includes a given file, unless it has passed unchanged.

usage: tidy.py BUILD_DIR FILE...
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

ROOT = Path(__file__).resolve().parent.parent
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "allsum" / "tidy-passed"
TIDY = ["clang-tidy-22", "--quiet"]
# The analyzer's default depth would take most of CI's time.
FLAGS = ["-Wno-unknown-warning-option", "-Xclang", "-analyzer-config", "-Xclang", "max-nodes=10000"]


def inputs_by_object(build: Path) -> dict[str, list[Path]]:
    """Each object's source file and headers, as the compiler told Ninja."""
    blocks = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True).split("\n\n")
    resolve = cache(lambda line: (build / line.strip()).resolve())
    return {block.split(":")[0]: [resolve(line) for line in block.splitlines()[1:]] for block in blocks}


@cache
def digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


def record(file: str, flags: str, inputs: list[Path]) -> Path:
    """The file that exists once clang-tidy has passed `file` with these flags, headers and checks."""
    read = [ROOT / ".clang-tidy", ROOT / "tests/.clang-tidy", *inputs]
    key = f"{TIDY} {FLAGS} {file} {flags}".replace(str(ROOT), "").encode()
    key += b"".join(digest(path) for path in read if "cmake_pch" not in path.name)
    return PASSED / hashlib.sha256(key).hexdigest()


def check(build: Path, flags: str, files: dict[str, Path]) -> int:
    """Counts the files with findings. They are checked as one, since their headers take most of the time."""
    first = Path(next(iter(files)))
    config = [f"--config-file={ROOT}/tests/.clang-tidy"] if first.is_relative_to(ROOT / "tests") else []
    # The analyzer looks into included source files only if the including file has this prefix.
    with NamedTemporaryFile(
        "w", buffering=1, dir=build, prefix="UnifiedSource", suffix=first.suffix
    ) as unity:
        unity.writelines(f'#include "{file}"  // NOLINT(bugprone-suspicious-include)\n' for file in files)
        command = [*TIDY, *config, unity.name, "--", *shlex.split(flags), *FLAGS]
        result = subprocess.run(command, cwd=build, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        for passed in files.values():
            passed.touch()
        return 0
    if len(files) > 1:  # two files may share a private name
        return sum(check(build, flags, {file: passed}) for file, passed in files.items())
    print(result.stdout or result.stderr, flush=True)
    return 1


def main() -> int:
    build, wanted = Path(sys.argv[1]).resolve(), {Path(name).resolve() for name in sys.argv[2:]}
    inputs = inputs_by_object(build)
    if not any(inputs.values()):
        sys.exit(f"nothing is compiled in {build}; run scripts/build first")
    groups: dict[tuple[str, str], dict[str, Path]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file, words = entry["file"], shlex.split(entry["command"])
        output = words[words.index("-o") + 1]
        if not wanted.intersection(inputs.get(output, [])) or Path(file).is_relative_to(build):
            continue
        # Clang cannot read GCC's precompiled header.
        flags = re.sub(r"-include \S+|-Werror|-Winvalid-pch", "", shlex.join(words[1 : words.index("-o")]))
        if not (passed := record(file, flags, inputs[output])).exists():
            groups.setdefault((output.split(".dir/")[0], flags), {})[file] = passed
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = sum(pool.map(lambda key: check(build, key[1], groups[key]), groups))
    print(f"clang-tidy: {sum(map(len, groups.values()))} changed files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

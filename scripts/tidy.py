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


def passes(build: Path, file: str, words: list[str], inputs: list[Path]) -> bool:
    # Clang cannot read GCC's precompiled header. Without it, a missing #include shows too.
    flags = re.sub(r"-include \S+|-Werror|-Winvalid-pch", "", shlex.join(words[1 : words.index("-o")]))
    command = [*TIDY, file, "--", *shlex.split(flags), *FLAGS]
    read = [
        ROOT / ".clang-tidy",
        ROOT / "tests/.clang-tidy",
        *(i for i in inputs if "cmake_pch" not in i.name),
    ]
    key = " ".join(command).replace(str(ROOT), "").encode() + b"".join(map(digest, read))
    record = PASSED / hashlib.sha256(key).hexdigest()
    if record.exists():
        return True
    result = subprocess.run(command, cwd=build, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    record.touch()
    return True


def main() -> int:
    build, wanted = Path(sys.argv[1]).resolve(), {Path(name).resolve() for name in sys.argv[2:]}
    inputs, chosen = inputs_by_object(build), {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        read = inputs.get(words[words.index("-o") + 1], [])
        if wanted.intersection(read) and not Path(entry["file"]).is_relative_to(build):
            chosen[entry["file"]] = (build, entry["file"], words, read)
    if not any(inputs.values()):
        sys.exit(f"nothing is compiled in {build}; run scripts/build first")
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(lambda job: passes(*job), chosen.values())).count(False)
    print(f"clang-tidy: {len(chosen)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

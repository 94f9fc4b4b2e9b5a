"""Runs clang-tidy on those of the given files that the build compiles, skipping any that has passed as it is.

usage: tidy.py BUILD_DIR FILE...
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "allsum" / "tidy-passed"
TIDY = ["clang-tidy-19", "--quiet", "--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-Wno-error"]
# The analyzer's default depth would take most of CI's time.
TIDY += [f"--extra-arg={word}" for word in ("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=10000")]
# So would the standard library's unused templates. A template is checked in the files that use it.
DELAY_TEMPLATES = [
    "--extra-arg=-fdelayed-template-parsing",
    "--extra-arg=-Wno-delayed-template-parsing-in-cxx20",
]


def preprocessed(entry: dict[str, str]) -> bytes:
    """The file with all that it includes, and its comments for NOLINT."""
    command = shlex.split(entry["command"])
    output = command.index("-o")
    del command[output : output + 2]
    source = subprocess.check_output([*command, "-E", "-P", "-C", "-dD"], cwd=entry["directory"])
    return source.replace(bytes(ROOT), b"")


def passes(build: Path, entry: dict[str, str]) -> bool:
    source = preprocessed(entry)
    # xsimd's headers do not compile with their templates delayed.
    tidy = TIDY if b"XSIMD_VERSION_MAJOR" in source else TIDY + DELAY_TEMPLATES
    checks = subprocess.check_output([TIDY[0], "--dump-config", entry["file"], "--"])
    record = PASSED / hashlib.sha256(source + checks + " ".join(tidy).encode()).hexdigest()
    if record.exists():
        return True
    result = subprocess.run(
        [*tidy, "-p", str(build), entry["file"]], capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    record.touch()
    return True


def main() -> int:
    build = Path(sys.argv[1])
    wanted = {Path(name).resolve() for name in sys.argv[2:]}
    entries = json.loads((build / "compile_commands.json").read_text())
    chosen = {entry["file"]: entry for entry in entries if Path(entry["file"]).resolve() in wanted}
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(lambda entry: passes(build, entry), chosen.values())).count(False)
    print(f"clang-tidy: {len(chosen)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

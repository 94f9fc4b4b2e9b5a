"""Where the sources and the built files are."""

from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


@dataclass
class Build:
    folder: Path

    def program(self, name: str) -> Path:
        return self.folder / "bin" / name

    def library(self, name: str) -> Path:
        return self.folder / "lib" / name


build = Build(REPOSITORY / "build")  # pytest's --build replaces the folder before any test is imported

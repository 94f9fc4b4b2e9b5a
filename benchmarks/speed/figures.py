"""What a row of the speed targets gives."""

from dataclasses import dataclass, field

KIB, MIB = 1 << 10, 1 << 20


@dataclass
class Figure:
    what: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    def is_met(self) -> bool:
        return (self.at_least or 0) <= self.value <= (self.at_most or float("inf"))


@dataclass
class Session:
    """The figures that charts.py draws."""

    sizes: dict[str, dict[int, float]] = field(default_factory=dict)  # seconds by library and size
    link: dict[str, dict[int, float]] = field(default_factory=dict)  # percent by contender and workers

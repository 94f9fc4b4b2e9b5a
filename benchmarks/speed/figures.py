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
        return (self.at_least or 0) <= self.value <= (float("inf") if self.at_most is None else self.at_most)


def describe(figure: Figure) -> str:
    line = f"{figure.what:<60}{figure.value:>8.{1 if figure.value >= 20 else 2}f} {figure.unit:<26}"
    if figure.at_least is None and figure.at_most is None:
        return line.rstrip()
    target = f"at least {figure.at_least:g}" if figure.at_least else f"at most {figure.at_most:g}"
    return f"{line}{target:<14}{'met' if figure.is_met() else 'MISSED'}"


@dataclass
class Session:
    """The figures that charts.py draws."""

    sizes: dict[str, dict[int, float]] = field(default_factory=dict)  # seconds by library and size
    link: dict[str, dict[int, float]] = field(default_factory=dict)  # percent by contender and workers

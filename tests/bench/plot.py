"""A line plot as SVG."""

import math
from collections.abc import Mapping, Sequence

WIDTH, HEIGHT = 640, 360
LEFT, RIGHT, TOP, BOTTOM = 50, 500, 50, 310
COLOURS = ("#0b62c4", "#b8560f")


def label(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#333") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def lines(title: str, unit: str, xs: Sequence[int], series: Mapping[str, Sequence[float]]) -> str:
    """Both axes are linear and start at zero. A series has one value for each of `xs`, or many
    that are spread evenly over them."""
    highest = max(max(values) for values in series.values())
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= highest)
    steps = math.ceil(highest / step)

    def across(x: float) -> float:
        return LEFT + (RIGHT - LEFT) * x / max(xs)

    def down(y: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * y / (step * steps)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        label(LEFT, 25, title, "start"),
        label((LEFT + RIGHT) / 2, BOTTOM + 40, unit),
        *(label(across(x), BOTTOM + 20, str(x)) for x in xs),
    ]
    for y in (step * number for number in range(steps + 1)):
        parts.append(f'<path d="M{LEFT} {down(y):.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(label(LEFT - 8, down(y) + 4, f"{y:g}", "end"))
    lowest_label = 0.0
    by_end = sorted(zip(COLOURS, series.items(), strict=False), key=lambda each: -each[1][1][-1])
    for colour, (name, values) in by_end:
        is_curve = len(values) > len(xs)
        spread = [max(xs) * at / len(values) for at in range(len(values))] if is_curve else xs
        points = [(across(x), down(y)) for x, y in zip(spread, values, strict=True)]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        pen = f'fill="none" stroke="{colour}" stroke-width="{1 if is_curve else 2}"'
        parts.append(f'<polyline points="{path}" {pen}/>')
        if not is_curve:
            parts += [
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>' for x, y in points
            ]
            name = f"{name}, {values[-1]:.2f}"
        lowest_label = max(points[-1][1] + 4, lowest_label + 16)
        parts.append(label(RIGHT + 10, lowest_label, name, "start", colour))
    return "\n".join([*parts, "</svg>\n"])

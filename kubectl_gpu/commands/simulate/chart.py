"""Draws allocation curves as SVG."""

from collections.abc import Mapping

_COLOURS = ("#1a7f37", "#0969da", "#bc4c00")
_FROM_PERCENT, _TO_X, _TO_Y = 80, 130, 100


def _at(x: float, y: float) -> tuple[float, float]:
    across = (x - _FROM_PERCENT) / (_TO_X - _FROM_PERCENT)
    up = (y - _FROM_PERCENT) / (_TO_Y - _FROM_PERCENT)
    return round(60 + 440 * across, 1), round(280 - 260 * up, 1)


def _label(x: float, y: float, words: str, style: str = 'text-anchor="middle"') -> str:
    return f'<text x="{x}" y="{y}" font-size="13" {style}>{words}</text>'


def svg(curves: Mapping[str, Mapping[int, float]]) -> str:
    """Draws the curves from 80 % on: below that every policy places everything."""
    parts = ['<rect width="640" height="330" fill="white"/>']
    for y in range(_FROM_PERCENT, _TO_Y + 1, 5):
        (left, height), (right, _) = _at(_FROM_PERCENT, y), _at(_TO_X, y)
        parts += [
            f'<path d="M{left} {height}H{right}" stroke="#ddd"/>',
            _label(left - 16, height + 4, str(y)),
        ]
    parts += [_label(_at(x, 0)[0], 298, str(x)) for x in range(_FROM_PERCENT, _TO_X + 1, 10)]
    parts.append(_label(280, 320, "GPU demand that has arrived, % of capacity"))
    parts.append(
        _label(-150, 18, "Allocated, % of capacity", 'text-anchor="middle" transform="rotate(-90)"')
    )
    ranked = sorted(curves.items(), key=lambda entry: -entry[1][max(entry[1])])
    for number, ((name, curve), colour) in enumerate(zip(ranked, _COLOURS, strict=False)):
        points = [
            _at(x, y) for x, y in sorted(curve.items()) if min(x, y) >= _FROM_PERCENT and x <= _TO_X
        ]
        line = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(
            _label(508, 76 + 20 * number, f"{name} {curve[max(curve)]:.1f} %", f'fill="{colour}"')
        )
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 330" font-family="sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])

"""Failures that crowd into a row, a column or a tile, more than chance would put there."""

import math
from collections.abc import Iterator

from tolmodel.checks import elements
from tolmodel.checks.finding import Finding

# A place is named if evenly scattered failures would crowd so with at most this chance.
_BY_CHANCE = 1e-5


def crowded(
    scan: elements.Scan, shape: tuple[int, ...], what: str = "failing"
) -> Iterator[Finding]:
    height, width = elements.as_grid(shape)
    rows, columns = sorted(scan.rows), sorted(scan.columns)
    # Scattered failures fill few of the crossings of their rows and columns, unless they fill
    # most of the output.
    crossings = len(rows) * len(columns)
    if scan.outside < 4 or scan.outside < crossings / 5 or crossings > height * width / 4:
        return
    if _log_chance(scan.outside, rows, columns, height, width) > math.log(_BY_CHANCE):
        return
    where = f"the {scan.outside:,} {what} elements all lie in"
    tall, wide = rows[-1] - rows[0] >= height / 2, columns[-1] - columns[0] >= width / 2
    if len(rows) == 1 < height or (wide and len(rows) <= height / 4 and len(rows) < len(columns)):
        yield Finding("bad_row", f"{where} {_listed('row', rows)}")
    elif len(columns) == 1 < width or (tall and len(columns) <= width / 4):
        yield Finding("bad_column", f"{where} {_listed('column', columns)}")
    elif not wide:
        yield Finding("bad_tile", f"{where} {_listed('row', rows)}, {_listed('column', columns)}")


def _log_chance(count: int, rows: list[int], columns: list[int], height: int, width: int) -> float:
    """A union bound on `count` scattered failures lying in so few lines, or in so short a span."""
    total = 0.0
    for lines, full in ((rows, height), (columns, width)):
        few, span = len(lines), lines[-1] - lines[0] + 1
        ways = math.lgamma(full + 1) - math.lgamma(few + 1) - math.lgamma(full - few + 1)
        in_span = math.log(full - span + 1) + count * math.log(span / full)
        total += min(ways + count * math.log(few / full), in_span, 0)
    return total


def _listed(name: str, places: list[int]) -> str:
    if len(places) > 3:
        return f"{len(places):,} {name}s from {places[0]} to {places[-1]}"
    return f"{name}{'s' * (len(places) > 1)} {', '.join(map(str, places))}"

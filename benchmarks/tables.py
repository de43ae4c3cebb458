"""Markdown tables of measurements."""

import statistics


def format_value(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def format_median(values):
    """Return "median (minimum to maximum)"."""
    summary = statistics.median(values), min(values), max(values)
    return "{} ({} to {})".format(*map(format_value, summary))


def format_ratio(numerators, denominators):
    """Return the median and range of the within-round ratios."""
    return format_median([a / b for a, b in zip(numerators, denominators, strict=True)])


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_table(header, rows=()):
    print()
    print_row(header)
    print_row(["---"] * len(header))
    for cells in rows:
        print_row(cells)


def print_rates(rates, unit):
    """Print each contestant's rates, and the first contestant's speedup over it."""
    first = next(iter(rates))
    rows = [
        [name, format_median(values), format_ratio(rates[first], values) if name != first else ""]
        for name, values in rates.items()
    ]
    print_table(["", f"{unit}: median (range)", f"Speedup of {first}"], rows)

"""Numbers and lists as a reader sees them. Rounding never makes a false statement of one."""

import math
from collections.abc import Iterable, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from numbers import Integral, Real
from typing import Any

MARKS = {"exact": "", "simulated": "≈", "bound": "≤", "lower bound": "≥"}
"""What stands before a number, by the method that found it."""
MARKS_LEGEND = "Numbers are exact, but ≈ marks a simulated one, and ≤ or ≥ a bound."
TYPED = str.maketrans({"≈": "~", "≤": "<=", "≥": ">=", "−": "-", "–": "-"})
"""The marks as a terminal shows them."""


def shown(value: Any, digits: int = 3) -> str:
    """A value in a table. Rounding never turns a number into 0 or 1.

    >>> [shown(value) for value in (0.0, 2e-9, 0.25, 0.99996, 1.0, 12000, None)]
    ['0', '2e-09', '0.250', '>0.999', '1', '12,000', '–']
    """
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{value:,}"
    if not isinstance(value, Real):
        return "–" if value is None else str(value)
    number, unit = float(value), 10.0**-digits
    if not math.isfinite(number):
        return "–"
    if number == 0 or abs(number - 1) < 1e-9:
        return str(round(number))
    if abs(number) < unit / 2:
        return f"{number:.0e}"
    return f">{1 - unit:.{digits}f}" if 1 - unit / 2 <= number < 1 else f"{number:,.{digits}f}"


def outwards(bound: float, *, upper: bool = True) -> float:
    """A bound rounded to the three digits shown, in the direction that keeps it true.

    >>> outwards(0.0124), outwards(0.05), outwards(0.0129, upper=False), outwards(2.1e-9)
    (0.013, 0.05, 0.012, 3e-09)
    """
    unit = min(-3, Decimal(f"{bound:.9g}").adjusted())
    rounding = ROUND_CEILING if upper else ROUND_FLOOR
    return float(Decimal(f"{bound:.9g}").quantize(Decimal(10) ** unit, rounding))


def marked(value: Any, method: str | None, digits: int = 3) -> str:
    """A value in a table, with the mark of its method.

    >>> marked(0.0124, "bound"), marked(0.9996, "simulated"), marked(0.5, "exact")
    ('≤0.013', '≈0.9996', '0.500')
    >>> marked(0.00078, "lower bound")
    '≥7e-04'
    """
    if value is None or method not in MARKS:
        return shown(value, digits)
    if method in ("bound", "lower bound"):
        value = outwards(value, upper=method == "bound")
    too_small = method == "lower bound" and 0 < value < 10.0**-digits  # `shown` may round it up
    text = f"{value:.0e}" if too_small else shown(value, digits)
    if MARKS[method] and text.startswith(">"):
        text = f"{math.floor(value * 10 ** (digits + 1)) / 10 ** (digits + 1)}"
    return MARKS[method] + text


def percent(share: float) -> str:
    """A share in a sentence. Rounding never turns it into none or all.

    >>> [percent(share) for share in (0, 0.0002, 0.034, 0.5, 0.99999, 1)]
    ['0%', 'under 0.1%', '3.4%', '50.0%', 'over 99.9%', '100%']
    """
    if share == 0 or share > 1 - 1e-9:
        return f"{share:.0%}"
    if not 0.001 <= share <= 0.999:
        return "under 0.1%" if share < 0.001 else "over 99.9%"
    return f"{float(shown(share)):.1%}"  # at a tie, the same digits as in a table


def stated(row: Mapping[str, Any], key: str, method: str | None = None) -> str:
    """A row's share in a sentence, with how it was found: `method`, or else what the row says.

    >>> stated({"a": 0.25, "a_method": "simulated"}, "a"), stated({"a": 0.3756}, "a", "lower bound")
    ('≈25.0%', 'at least 37.5%')
    >>> stated({"a": 0.0, "a_high": 0.012}, "a", "simulated")
    '≈0% (up to 1.2%)'
    >>> stated({"a": 0.99999}, "a", "simulated")
    'over 99.9% (simulated)'
    """
    value, method = row[key], method or row.get(f"{key}_method")
    if method in ("bound", "lower bound") and (value or method != "bound"):
        upper = method == "bound"
        return f"at {'most' if upper else 'least'} {100 * outwards(value, upper=upper):g}%"
    text = percent(value)
    if method != "simulated":
        return text
    if value == 0 and row.get(f"{key}_high"):  # no case seen is not yet a rate of 0
        return f"≈0% (up to {100 * outwards(row[f'{key}_high']):g}%)"
    return f"≈{text}" if text[0].isdigit() else f"{text} (simulated)"


def listed(words: Iterable[str]) -> str:
    """
    >>> listed(["a"]), listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def by_scenario(answers: Iterable[tuple[str, str]]) -> str:
    """Sentences, each on a line of its own after the scenarios for which it holds.

    >>> print(by_scenario([("a", "It helps."), ("b", "It harms."), ("c", "It helps.")]))
    a and c: It helps.
    b: It harms.
    """
    places: dict[str, list[str]] = {}
    for scenario, text in answers:
        places.setdefault(text, []).append(scenario)
    if len({scenario for on in places.values() for scenario in on}) == 1:
        return "\n".join(places)
    return "\n".join(f"{listed(on)}: {text}" for text, on in places.items())


def counted(number: int, noun: str) -> str:
    """
    >>> counted(1, "map"), counted(1200, "map")
    ('1 map', '1,200 maps')
    """
    return f"{number:,} {noun}{'s' * (number != 1)}"


def one_line(text: object) -> str:
    """Anyone's text without line breaks or control characters, which XML and LaTeX cannot hold."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))

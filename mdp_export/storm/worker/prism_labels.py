"""Labels for a PRISM program's unlabelled commands, so that choices can be named after them.

No other module has such a label, so Storm builds the same choices in the same order. But it looks
at every label in every state. So commands share one if their guards ask for different values of
one variable, as `s=1 & ...` and `s=2 & ...` do, and the state then says which command it was.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .arithmetic import Expression
from .program import COMMAND, Shared


class Group(NamedTuple):
    """Commands of one module, of which no state enables two."""

    variable: str | None  # None for a command on its own
    numbers: dict[int, int]  # by the variable's value, the command's number in the module

    def label(self, module: str) -> str:
        return f"{module}{COMMAND}{min(self.numbers.values())}"


def label_commands(tokens: list[str], expressions: dict[int, Expression]) -> list[Shared]:
    """Label each group of unlabelled commands, and give the labels the rewards of `[]`.

    The largest group in a module that is not copied stays unlabelled, which costs Storm nothing.
    `expressions` are those of the program, by the place of their first token.
    """
    places: dict[str, list[int]] = {}  # by module, where its commands start
    variables: dict[str, set[str]] = {}
    copies, paid, block = [], [], ""
    for i, token in enumerate(tokens):
        if token == "module" and tokens[i + 2] == "=":
            copies.append(i)
        elif token == "module":
            block = tokens[i + 1]
        elif token == "endmodule":
            block = ""
        elif token == "[" and block and tokens[i - 1] == ":":
            variables.setdefault(block, set()).add(tokens[i - 2])
        elif token == "[" and block:
            places.setdefault(block, []).append(i)
        elif token == "[" and tokens[i + 1] == "]" and ";" in tokens[i:]:
            paid.append(i)

    groups: dict[str, list[Group]] = {}
    for module, starts in places.items():
        guards = {
            n: expressions.get(i + 2) for n, i in enumerate(starts, 1) if tokens[i + 1] == "]"
        }
        groups[module] = _grouped(guards, variables.get(module, set()))
    copied = {tokens[i + 3] for i in copies}
    own = [group for module in groups if module not in copied for group in groups[module]]
    bare = max(own, key=lambda group: len(group.numbers), default=None)
    for module, some in groups.items():
        for group in some:
            for number in group.numbers.values() if group is not bare else ():
                tokens[places[module][number - 1]] += group.label(module)
    for i in copies:
        name, base = tokens[i + 1], tokens[i + 3]
        pairs = tokens[i + 5 : tokens.index("]", i)] if "]" in tokens[i:] else []
        renamed = dict(zip(pairs[::4], pairs[2::4], strict=False))
        some = groups.get(base, [])
        groups[name] = [Group(renamed.get(v or "", v), numbers) for v, numbers in some]
        tokens[i + 4] += "".join(f"{group.label(base)}={group.label(name)}, " for group in some)

    shared = [
        Shared(
            "" if group is bare else group.label(module),
            group.variable,
            sorted((value, f"{module}{COMMAND}{n}") for value, n in group.numbers.items()),
        )
        for module, some in groups.items()
        for group in some
    ]
    labels = [one.label for one in shared]
    for i in paid if labels else ():
        item = " ".join(tokens[i + 1 : tokens.index(";", i) + 1])
        tokens[i] = "".join(f"[{label}{item} " for label in labels[1:]) + f"[{labels[0]}"
    return shared


def _grouped(guards: dict[int, Expression], variables: set[str]) -> list[Group]:
    """The numbered commands in groups, by the one of `variables` that most guards fix."""
    fixed = {n: dict(_fixed(guard, variables)) for n, guard in guards.items()}
    counts = Counter(name for values in fixed.values() for name in values)
    variable = max(counts, key=counts.__getitem__, default="")
    alone, groups, seen = [], list[Group](), Counter[int]()
    for number, values in fixed.items():
        if (value := values.get(variable)) is None:
            alone.append(Group(None, {0: number}))
            continue
        if seen[value] == len(groups):
            groups.append(Group(variable, {}))
        groups[seen[value]].numbers[value] = number
        seen[value] += 1
    return groups + alone


def _fixed(guard: Expression, variables: set[str]) -> Iterator[tuple[str, int]]:
    """The terms `VARIABLE=NUMBER` without which a guard cannot hold."""
    match guard:
        case {"op": "∧", "left": left, "right": right}:
            yield from _fixed(left, variables)
            yield from _fixed(right, variables)
        case {"op": "=", "left": str(name), "right": int(value)} if name in variables:
            if value < 2**53:  # Storm compares doubles
                yield name, value

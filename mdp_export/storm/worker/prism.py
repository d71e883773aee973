"""Prepares a PRISM program for Storm, by edits that keep every line's number."""

from collections.abc import Iterator
from typing import NamedTuple

from .arithmetic import (
    TESTS,
    TWIN,
    Arithmetic,
    Expression,
    apply,
    given_values,
    ite,
    never_all_zero,
    op,
)
from .prism_expressions import PREDICATES, NoExpression, Parser, spell, split_tokens
from .prism_labels import label_commands
from .program import OWN, STORMS_NAMES, Prepared

STORMS_KEYWORDS = {"ma", "ctmdp", "smg", "pta", "pomdp", "floor", "ceil", *PREDICATES}
"""Storm lets nothing have these names."""
KEYWORDS = {"const", "formula", "label", "module", "endmodule", "rewards", "endrewards", "global"}
KEYWORDS |= {"init", "endinit", "int", "double", "bool", "system", "endsystem"}
OUT_OF_RANGE = -(2**40)


class Found(NamedTuple):
    """An expression in `tokens[first:last]`."""

    first: int
    last: int
    tree: Expression
    foreign: bool


def prepare_prism(text: str, constants: dict[str, str]) -> Prepared:
    """The program with PRISM's arithmetic, free names, named rewards and no observations."""
    gaps, tokens = split_tokens(text)

    def joined() -> str:
        return "".join(gap + token for gap, token in zip(gaps, tokens, strict=False))

    _free_names(tokens)
    facts = {"partially_observable": _drop_observations(tokens), "rewards": _name_rewards(tokens)}
    as_written = joined()
    gaps, tokens = split_tokens(as_written)
    found = {one.first: one for one in _expressions(tokens)}
    _mend(tokens, found, constants)
    if not {"dtmc", "probabilistic"} & set(tokens):
        facts["commands"] = label_commands(tokens, {i: one.tree for i, one in found.items()})
    return Prepared(joined(), as_written, facts)


def _free_names(tokens: list[str]) -> None:
    """Rename what Storm would take for its own."""
    for i, token in enumerate(tokens):
        if token.startswith('"') and token[1:-1] in STORMS_NAMES | STORMS_KEYWORDS:
            tokens[i] = f'"{token[1:-1]}{OWN}"'
        elif token in STORMS_KEYWORDS or token == "_OutOfBoundsBit":
            before, after = tokens[i - 1], tokens[i + 1]
            between_declarations = before in ("", ";") or before.startswith("end")
            is_type = between_declarations and (after.isidentifier() or not after)
            if not (is_type or after == "(" or tokens[i - 2] == "func"):
                tokens[i] += OWN


def _drop_observations(tokens: list[str]) -> bool:
    """Turn a POMDP into its MDP, and say if it was one. Storm fails on many observations."""
    if "pomdp" not in tokens:
        return False
    tokens[tokens.index("pomdp")] = "mdp"
    for i, token in enumerate(tokens):
        named = token == "observable" and tokens[i + 1].startswith('"')
        end = ";" if named else "endobservables" if token == "observables" else None
        if end and end in tokens[i:]:
            last = tokens.index(end, i) + 1
            tokens[i:last] = [""] * (last - i)
    return True


def _name_rewards(tokens: list[str]) -> list[str]:
    """The rewards in their order. Those without a name become `default`, `default_2` and so on."""
    after = {i: tokens[i + 1] for i, token in enumerate(tokens) if token == "rewards"}
    free = (f'"default_{n + 1}"' if n else '"default"' for n in range(len(after)))
    unused = [name for name in free if name not in after.values()]
    for i, name in after.items():
        if not name.startswith('"'):
            after[i] = unused.pop(0)
            tokens[i] += f" {after[i]} "
    return [name.strip('"') for name in after.values()]


def _expressions(tokens: list[str]) -> Iterator[Found]:
    """Every outermost expression. Names in declarations count too, and nothing changes them."""
    i = 0
    while i < len(tokens):
        token, before, after = tokens[i], tokens[i - 1], tokens[(i + 1) % len(tokens)]
        declared = after == "=" and before in KEYWORDS - {"init", "rewards"}
        update = after == "'" or (token, after) == ("true", "+")
        if token == "module" and tokens[i + 2] == "=" and "]" in tokens[i:]:
            i = tokens.index("]", i)
        elif token and token not in KEYWORDS and not declared and not update:
            parser = Parser(tokens, i)
            try:
                tree = parser.expression()
                yield Found(i, parser.at, tree, parser.foreign)
                i = parser.at - 1
            except NoExpression:  # punctuation, or an error for Storm to report
                pass
        i += 1


def _mend(tokens: list[str], found: dict[int, Found], constants: dict[str, str]) -> None:
    """Rewrite the expressions that need it, and declare the twins that they then use."""
    given, definitions, reals = given_values(constants), {}, []
    ends: dict[str, tuple[int, str]] = {}  # where each declaration ends, and how it starts
    for i, token in enumerate(tokens):
        if token == "const" and tokens[i + 2] in ("=", ";"):
            tokens[i] = "const int "  # Storm reads `const interval` as `const int erval`
        if token == "formula" or (token, tokens[i - 1]) == ("double", "const"):
            name, body = tokens[i + 1], found.get(i + 3) if tokens[i + 2] == "=" else None
            if body or name in given:
                definitions[name] = body.tree if body else given[name]
                ends[name] = body.last if body else i + 2, token.replace("double", "const double")
                reals += [name] * (token == "double")
    arithmetic = Arithmetic(definitions, reals)

    probabilities: list[Expression] = []
    edits, in_updates = [], False
    for i, token in enumerate(tokens):
        if token in ("->", ";"):
            probabilities, in_updates = [], token == "->"
        if not (one := found.get(i)):
            continue
        tree = arithmetic.mend(one.tree)
        if tokens[i - 2] == "'" and _may_be_fraction(one.tree, definitions):
            tree = arithmetic.mend(one.tree, True)  # PRISM refuses it, and Storm would cut it off
            tree = ite(op("=", tree, apply("floor", tree)), tree, OUT_OF_RANGE)
        elif in_updates and tokens[one.last] == ":":
            probabilities.append(tree)
            if not _another_branch(tokens, one.last):
                tree = never_all_zero(probabilities)
        if one.foreign or tree != one.tree:
            edits.append((one, spell(tree)))
    for one, text in edits:
        tokens[one.first : one.last] = [text] + [""] * (one.last - one.first - 1)

    for i, token in enumerate(tokens):  # a renamed module renames the twins too
        if token in arithmetic.twins and tokens[i + 1] == "=" and tokens[i - 1] in ("[", ","):
            tokens[i] = f"{token}{TWIN}={arithmetic.name_in_tests(tokens[i + 2])}, {token}"
    for name, tree in arithmetic.twins.items():
        end, start = ends[name]
        tokens[end] += f" {start} {name}{TWIN} = {spell(tree)};"


def _another_branch(tokens: list[str], colon: int) -> bool:
    """Whether a `+` outside brackets comes before the command ends."""
    depth = 0
    for i in range(colon, len(tokens)):
        depth += (tokens[i] == "(") - (tokens[i] == ")")
        if tokens[i] == ";" or (tokens[i] == "+" and not depth):
            return tokens[i] == "+"
    return False


def _may_be_fraction(e: Expression, definitions: dict[str, Expression]) -> bool:
    """Whether a quotient or power reaches the value. Of whole numbers, Storm calls them whole."""
    if isinstance(e, str) and e in definitions:
        return _may_be_fraction(definitions[e], {k: v for k, v in definitions.items() if k != e})
    if not isinstance(e, dict) or e["op"] in (*TESTS, *PREDICATES):
        return False
    return e["op"] in ("/", "pow") or any(
        _may_be_fraction(part, definitions) for part in list(e.values())[1:]
    )

"""Finding the literals of module-level constants in Python source, and replacing only those."""

import ast
import codecs
import itertools
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from verdax.envs.common.errors import VerdaxError

_UTF16_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_BYTE_ORDER_MARK = "\ufeff"
_SCOPE_NODES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda
_MAX_LISTED_NAMES = 20


class Constant(NamedTuple):
    """A name that a module assigns once, to a number literal."""

    value: float  # an `int` if the literal is one, unless the name is annotated as `float`
    start: int  # of the literal and its sign, as an offset into the source in UTF-8
    end: int


class TunableSource:
    """The source file `data`, in which `constants` has each of `names`. Errors name it as `label`."""

    def __init__(self, data: bytes, names: Collection[str], label: str) -> None:
        self._encoding = _UTF16_ENCODINGS.get(data[:2], "utf-8")
        text = data.decode(self._encoding)
        self._prefix = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
        self._utf8_source = text.removeprefix(self._prefix).encode()
        self.constants = _find_constants(self._utf8_source, names, label)

    @property
    def values(self) -> dict[str, float]:
        """The value of each constant in the file."""
        return {name: constant.value for name, constant in self.constants.items()}

    @property
    def surrounding_code(self) -> list[bytes]:
        """The parts of the source before, between and after the literals."""
        spans = sorted((constant.start, constant.end) for constant in self.constants.values())
        offsets = [0, *itertools.chain(*spans), len(self._utf8_source)]
        return [self._utf8_source[start:end] for start, end in zip(offsets[::2], offsets[1::2], strict=True)]

    def render_source(self, values: Mapping[str, float]) -> str:
        """Return the source with `values`. A literal whose value is unchanged keeps its spelling."""
        source = self._utf8_source
        for name, constant in sorted(self.constants.items(), key=lambda item: -item[1].start):
            if values[name] != constant.value:
                source = source[: constant.start] + repr(values[name]).encode() + source[constant.end :]
        return source.decode()

    def render_file(self, values: Mapping[str, float]) -> bytes:
        """Return `render_source` in the file's encoding, with its byte-order mark."""
        return (self._prefix + self.render_source(values)).encode(self._encoding)


def _find_constants(utf8_source: bytes, names: Collection[str], label: str) -> dict[str, Constant]:
    with warnings.catch_warnings(action="ignore"):
        module = ast.parse(utf8_source.decode())
    # `bytes.splitlines` splits where Python's parser does, and the parser's columns count UTF-8 bytes.
    line_offsets = [0, *itertools.accumulate(map(len, utf8_source.splitlines(keepends=True)))]
    literals: dict[str, Constant] = {}
    for name, expression, is_float in _iter_assignments(module):
        if (value := _parse_number(expression)) is not None:
            assert expression.end_lineno and expression.end_col_offset
            start = line_offsets[expression.lineno - 1] + expression.col_offset
            end = line_offsets[expression.end_lineno - 1] + expression.end_col_offset
            literals[name] = Constant(float(value) if is_float else value, start, end)

    binding_lines = _find_binding_lines(module)
    names_by_offset: dict[int, str] = {}
    for name in names:
        lines = sorted(binding_lines.get(name, ()))
        if not lines:
            tunable_names = [other for other in literals if len(binding_lines[other]) == 1]
            listed_names = ", ".join(tunable_names[:_MAX_LISTED_NAMES]) or "none"
            raise VerdaxError(
                f"{label} has no module-level constant {name}; its number constants are: {listed_names}"
                f"{', ...' if len(tunable_names) > _MAX_LISTED_NAMES else ''}"
            )
        if len(lines) > 1:
            raise VerdaxError(
                f"{label}: {name} is assigned more than once (lines {', '.join(map(str, lines))}); "
                "a tuned constant needs exactly one assignment"
            )
        if name not in literals:
            raise VerdaxError(
                f"{label}, line {lines[0]}: {name} is not a number literal; "
                f"expected an assignment such as {name} = 3 or {name} = -0.5"
            )
        if (first_name := names_by_offset.setdefault(literals[name].start, name)) != name:
            raise VerdaxError(f"{label}, line {lines[0]}: {first_name} and {name} share one literal")
    return {name: literals[name] for name in names}


def _parse_number(expression: ast.expr) -> float | None:
    """Return the value of an `int` or `float` literal with an optional sign, and otherwise None."""
    match expression:
        case ast.Constant(value=value) | ast.UnaryOp(ast.UAdd() | ast.USub(), ast.Constant(value=value)):
            return ast.literal_eval(expression) if type(value) in (int, float) else None
    return None


def _iter_scope(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes in `scope`, without the contents of nested scopes, in the order of the source."""
    stack = list(ast.iter_child_nodes(scope))[::-1]
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, ast.comprehension):  # its target is local to it
            stack += [node.iter, *node.ifs]
        elif not (isinstance(node, _SCOPE_NODES) or (isinstance(node, ast.AnnAssign) and not node.value)):
            stack += list(ast.iter_child_nodes(node))[::-1]


def _iter_assignments(module: ast.Module) -> Iterator[tuple[str, ast.expr, bool]]:
    """Yield each name that `module` assigns, its expression, and whether it is annotated as `float`."""
    for node in _iter_scope(module):
        match node:
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as expression):
                yield name, expression, ast.unparse(annotation).endswith(("float", "Final[float]"))
            case ast.Assign(targets, expression):
                for target in targets:
                    yield from ((name, item, False) for name, item in _match_targets(target, expression))


def _match_targets(target: ast.expr, expression: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """Yield each name in `target` with its part of `expression`, as in `A, B = 1, 2`."""
    if isinstance(target, ast.Name):
        yield target.id, expression
    elif isinstance(target, ast.Tuple | ast.List) and isinstance(expression, ast.Tuple | ast.List):
        for item_target, item in zip(target.elts, expression.elts, strict=False):
            if isinstance(item_target, ast.Starred) or isinstance(item, ast.Starred):
                return  # the later positions no longer correspond
            yield from _match_targets(item_target, item)


def _find_binding_lines(module: ast.Module) -> dict[str, list[int]]:
    """Return the lines that bind each global name of `module`, also through a `global` statement."""
    lines: dict[str, list[int]] = {}
    for scope in [module, *(node for node in ast.walk(module) if isinstance(node, _SCOPE_NODES))]:
        nodes = list(_iter_scope(scope))
        global_names = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        for node in nodes:
            match node:
                case (
                    ast.Name(id=name, ctx=ast.Store())
                    | ast.FunctionDef(name=name)
                    | ast.ClassDef(name=name)
                    | ast.alias(asname=str(name))
                    | ast.alias(name=name)
                ) if scope is module or name in global_names:
                    lines.setdefault(name, []).append(node.lineno)
    return lines

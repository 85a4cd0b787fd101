"""Stable digests of values, of files, and of the code that a function or class reaches."""

import ast
import hashlib
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

SCHEMA_PACKAGE = "sg_retrieval.config"
"""Not followed: a cache key holds the values of the settings, not their schema."""
MODULE_BODY = "<module>"
"""The definition name of a module's statements that bind no name, such as a call that registers a codec."""
LOGGER_NAMES = frozenset({"log", "logger", "warnings"})
REGISTERING_DECORATORS = ("overload", "register", "lower")
IGNORED_FIELDS = frozenset({"annotation", "returns", "type_params", "type_comment", "kind", "ctx", "msg"})


def compute_digest(value: object) -> str:
    """Return 16 hex digits that identify the JSON value `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(*parts: object) -> int:
    """Return a random seed that depends only on `parts`, and so not on the order in which jobs run."""
    return int(compute_digest(parts), 16)


@cache
def _find_source_file(module: str) -> Path | None:
    package, *parts = module.split(".")
    stem = Path(sys.modules[package].__path__[0], *parts)
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


def _get_dotted_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return (owner := _get_dotted_name(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _list_imports(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, str]]:
    """Yield each name that `node` binds, with the dotted name of its target."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield alias.asname or alias.name, f"{module}.{alias.name}"
        else:
            root = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (root, root)


def _list_bound_names(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            decorators = [getattr(node, "func", node) for node in statement.decorator_list]
            names = [(_get_dotted_name(node) or "").rpartition(".")[2] for node in decorators]
            is_registered = any(name.startswith(REGISTERING_DECORATORS) for name in names)
            return [name, MODULE_BODY] if is_registered else [name]
    targets = [node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)]
    names = [node.id for node in targets if isinstance(node, ast.Name)]
    is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.TypeAlias)
    return names if is_assignment and len(names) == len(targets) else [*names, MODULE_BODY]


def _affects_results(node: object) -> bool:
    """Return False for docstrings, log calls and `if TYPE_CHECKING` blocks."""
    match node:
        case ast.Expr(value=ast.Constant()) | ast.If(test=ast.Name(id="TYPE_CHECKING")):
            return False
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=owner)))):
            return owner not in LOGGER_NAMES
    return True


class _Module:
    """The top-level statements of one source file, by the name that they bind."""

    def __init__(self, name: str, path: Path) -> None:
        self.package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        self.statements: dict[str, list[ast.stmt]] = defaultdict(list, {MODULE_BODY: []})
        self.imports: dict[str, set[str]] = defaultdict(set)
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.Import | ast.ImportFrom | ast.If | ast.Try):
                for node in ast.walk(statement):
                    if isinstance(node, ast.Import | ast.ImportFrom):
                        for bound_name, target in _list_imports(node, self.package):
                            self.imports[bound_name].add(target)
            if _affects_results(statement) and not isinstance(statement, ast.Import | ast.ImportFrom):
                for bound_name in _list_bound_names(statement):
                    self.statements[bound_name].append(statement)


@cache
def _load_module(name: str) -> _Module:
    if (path := _find_source_file(name)) is None:
        raise ModuleNotFoundError(name)
    return _Module(name, path)


class _Definition(NamedTuple):
    module: str
    name: str


class _NormalizedCode:
    """The digest of one definition without docstrings, annotations and messages, and the names it uses."""

    def __init__(self, definition: _Definition) -> None:
        self._module = _load_module(definition.module)
        self._package_prefix = definition.module.partition(".")[0] + "."
        self.local_imports: dict[str, set[str]] = defaultdict(set)
        self.names: set[str] = set()
        self.module_names: set[str] = set()
        """String constants that may name a module, as in a registry for `importlib.import_module`."""
        self.digest = compute_digest(self._normalize_node(self._module.statements[definition.name]))

    def _normalize_node(self, node: Any) -> Any:
        match node:
            case list():
                parts = [self._normalize_node(part) for part in node if _affects_results(part)]
                return [part for part in parts if part is not None]
            case ast.Name() | ast.Attribute() if name := _get_dotted_name(node):
                self.names.add(name)
                return name
            case ast.Constant(value=value):
                if isinstance(value, str) and value.startswith(self._package_prefix):
                    self.module_names.add(value)
                return ["Constant", ascii(value)]
            case ast.Import() | ast.ImportFrom():
                for bound_name, target in _list_imports(node, self._module.package):
                    self.local_imports[bound_name].add(target)
                return None
            case ast.Raise(exc=ast.Call(func=exception_type)):
                return ["Raise", _get_dotted_name(exception_type)]
            case ast.AnnAssign(target=target, value=value) if value:
                return self._normalize_node(ast.Assign([target], value))
            case ast.ClassDef(body=body):
                # Stored records are instantiated from the types of their fields, so those types are reached.
                self._normalize_node([field.annotation for field in body if isinstance(field, ast.AnnAssign)])
            case _ if not isinstance(node, ast.AST):
                return repr(node)
        fields = (getattr(node, field) for field in node._fields if field not in IGNORED_FIELDS)
        return [type(node).__name__, *map(self._normalize_node, fields)]


_normalize_definition = cache(_NormalizedCode)


@cache
def _resolve_name(dotted_name: str, package: str) -> frozenset[_Definition | str]:
    """Return the definitions behind `dotted_name`, or the name itself if it is outside `package`."""
    module, *parts = dotted_name.split(".")
    if module != package:
        return frozenset([dotted_name])
    if f"{dotted_name}.".startswith(f"{SCHEMA_PACKAGE}."):
        return frozenset()
    while parts and _find_source_file(f"{module}.{parts[0]}"):
        module = f"{module}.{parts.pop(0)}"
    source = _load_module(module)
    if not parts:
        return frozenset(_Definition(module, name) for name in source.statements)
    if parts[0] in source.statements:
        return frozenset([_Definition(module, parts[0])])
    targets = (".".join([target, *parts[1:]]) for target in source.imports.get(parts[0], ()))
    return frozenset(result for target in targets for result in _resolve_name(target, package))


@cache
def _link_definition(definition: _Definition) -> tuple[str, frozenset[_Definition]]:
    """Return a digest of `definition` and of its names' bindings, and the definitions that it uses."""
    code, module = _normalize_definition(definition), _load_module(definition.module)
    dotted_names = {(name, name) for name in code.module_names}
    for name in code.names:
        root, dot, attributes = name.partition(".")
        targets = code.local_imports.get(root, set()) | module.imports.get(root, set())
        if root in module.statements:
            targets.add(f"{definition.module}.{root}")
        dotted_names |= {(name, target + dot + attributes) for target in targets}
    bindings, references = set(), {_Definition(definition.module, MODULE_BODY)}
    for name, dotted_name in dotted_names:
        for target in _resolve_name(dotted_name, definition.module.partition(".")[0]):
            if isinstance(target, _Definition):
                references.add(target)
            bindings.add((name, target if isinstance(target, str) else _normalize_definition(target).digest))
    # An empty module body is left out, so that moving a definition to another module keeps every digest.
    references = {target for target in references if _load_module(target.module).statements[target.name]}
    return compute_digest([code.digest, sorted(bindings)]), frozenset(references)


def _compute_reachable_digest(dotted_names: Iterable[str]) -> str:
    roots = (root for name in dotted_names for root in _resolve_name(name, name.partition(".")[0]))
    visited = {root for root in roots if isinstance(root, _Definition)}
    pending = list(visited)
    while pending:
        references = _link_definition(pending.pop())[1] - visited
        visited |= references
        pending += references
    return compute_digest(sorted(_link_definition(definition)[0] for definition in visited))


@cache
def compute_code_digest(*definitions: Callable[..., Any]) -> str:
    """Return a digest of the top-level functions or classes `definitions`, and of all that they reach.

    A function, class or constant of the same package is reached if reached code names it. Comments,
    docstrings, annotations, log calls, the arguments of raised exceptions and the config schema are left out.
    """
    return _compute_reachable_digest(f"{item.__module__}.{item.__qualname__}" for item in definitions)


@cache
def compute_source_digest(module: str) -> str:
    """Return `compute_code_digest` of every definition in `module`, without importing it."""
    if _find_source_file(module) is None:
        raise ModuleNotFoundError(module)
    return _compute_reachable_digest([module])

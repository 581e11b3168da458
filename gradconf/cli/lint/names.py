"""What the names in a Python file refer to, as far as imports and assignments show."""

import ast
from collections import ChainMap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_PARTIAL = ("functools.partial", "functools.partialmethod")
_IMPORTERS = ("pytest.importorskip", "importlib.import_module")
_MOST_MEANINGS = 8  # of a name, which `x = x.a` in one branch after another would double each time
_Children = Iterator[ast.AST]
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Reference(NamedTuple):
    """A use of an imported object."""

    target: str  # its dotted name
    node: ast.expr | ast.alias
    call: ast.Call | None  # the call or `partial` that gives it arguments
    holders: tuple[str, ...]  # the classes and functions around it
    skipped: int = 0  # arguments of `call` that are not its own


def references(
    tree: ast.Module, lines: list[bytes], words: set[str], exports: dict[str, set[str]]
) -> Iterator[Reference]:
    """The uses, and the imports without one, of at least everything whose name is in `words`.

    `exports` is what each module's star import brings.
    """
    resolver = _Resolver(lines, words, exports)
    resolver.run(tree)
    yield from resolver.found
    used = [each.target for each in resolver.found]
    for each in resolver.imports:
        if not any(f"{target}.".startswith(f"{each.target}.") for target in used):
            yield each


class _Resolver:
    """Each `visit_` method gives the nodes to visit next, and resumes when they are done."""

    def __init__(self, lines: list[bytes], words: set[str], exports: dict[str, set[str]]) -> None:
        self._lines = lines
        self._words = {word.encode() for word in words}  # and their aliases, as they are bound
        self.found: list[Reference] = []
        self.imports: list[Reference] = []
        self._exports = exports
        # A name may mean several things after branches; it means none if it is the user's own.
        self._names: ChainMap[str, frozenset[str]] = ChainMap()
        self._enclosing = self._names  # what a function that is defined here can see
        self._holders: tuple[str, ...] = ()
        self._branches = 0
        self._later: list[tuple[_Function, ChainMap[str, frozenset[str]], tuple[str, ...]]] = []

    def run(self, tree: ast.Module) -> None:
        self._walk([tree])
        while self._later:  # a body runs after the scope around it has bound its names
            function, outer, self._holders = self._later.pop()
            text = b"".join(self._lines[function.lineno - 1 : function.end_lineno])
            if text.isascii() and not any(word in text for word in self._words):
                continue
            self._names = self._enclosing = outer.new_child()
            given = function.args
            positional = [*given.posonlyargs, *given.args]
            for each in (*positional, *given.kwonlyargs, given.vararg, given.kwarg):
                if each is not None:
                    self._bind(each.arg)
            self._walk(function.body if isinstance(function.body, list) else [function.body])

    def _walk(self, nodes: Iterable[ast.AST]) -> None:
        """Without recursion, since a long sum or chain of `elif` is a deep tree."""
        stack = [iter(nodes)]
        while stack:
            if (node := next(stack[-1], None)) is None:
                stack.pop()
                continue
            visit = getattr(self, f"visit_{type(node).__name__}", ast.iter_child_nodes)
            stack.append(iter(visit(node) or ()))

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._bind(alias.asname or top, alias.name if alias.asname else top)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            if alias.name == "*":
                for name in self._exports.get(module, ()):
                    self._bind(name, f"{module}.{name}")
            else:
                target = f"{module}.{alias.name}"
                self._bind(alias.asname or alias.name, target)
                self.imports.append(Reference(target, alias, None, self._holders))

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr) -> _Children:
        if node.value is not None:
            yield node.value
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from self._assign(target, node.value)

    visit_AnnAssign = visit_NamedExpr = visit_Assign

    def visit_FunctionDef(self, node: _Function) -> _Children:
        outer = self._holders
        if not isinstance(node, ast.Lambda):
            self._holders = (*outer, node.name)
            yield from node.decorator_list
            self._bind(node.name)
        yield node.args
        self._later.append((node, self._enclosing, self._holders))
        self._holders = outer

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> _Children:
        names, holders = self._names, self._holders
        self._names, self._holders = names.new_child(), (*holders, node.name)
        yield from ast.iter_child_nodes(node)
        self._names, self._holders = names, holders
        self._bind(node.name)

    def visit_If(self, node: ast.If | ast.Try) -> _Children:
        self._branches += 1
        yield from ast.iter_child_nodes(node)
        self._branches -= 1

    visit_Try = visit_If

    def visit_Name(self, node: ast.Name | ast.Attribute) -> _Children:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            self._bind(node.id)
        elif not self._use(node):
            yield from ast.iter_child_nodes(node)

    visit_Attribute = visit_Name

    def visit_Call(self, node: ast.Call) -> _Children:
        callee, arguments = self._meanings(node.func), list(node.args)
        if "getattr" in callee and self._use(node):
            return
        if arguments and not callee.isdisjoint(_PARTIAL) and self._use(arguments[0], node, 1):
            del arguments[0]
        elif not self._use(node.func, node):
            yield node.func
        yield from (*arguments, *node.keywords)

    def _use(self, node: ast.expr, call: ast.Call | None = None, skipped: int = 0) -> bool:
        targets = self._meanings(node)
        self.found += [Reference(each, node, call, self._holders, skipped) for each in targets]
        return bool(targets) and not (isinstance(node, ast.Call) and call is not None)

    def _meanings(self, node: ast.expr) -> frozenset[str]:
        attributes = ""
        while True:
            match node:
                case (
                    ast.Attribute(value=owner, attr=name)
                    | ast.Call(
                        func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name)), *_]
                    )
                ):
                    node, attributes = owner, f".{name}{attributes}"
                case ast.Name(id=name):
                    return frozenset(each + attributes for each in self._names.get(name, [name]))
                case ast.Call(
                    func=ast.Name() | ast.Attribute(value=ast.Name()) as callee,
                    args=[ast.Constant(value=str(module)), *_],
                ) if not self._meanings(callee).isdisjoint(_IMPORTERS):
                    return frozenset([module + attributes])
                case _:
                    return frozenset()

    def _assign(self, target: ast.expr, value: ast.expr) -> _Children:
        match target, value:
            case ast.Name(id=name), ast.Call(func=callee, args=[wrapped, *_]) if not self._meanings(
                callee
            ).isdisjoint(_PARTIAL):
                self._bind(name, *self._meanings(wrapped))
            case ast.Name(id=name), _:
                self._bind(name, *self._meanings(value))
            case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    yield from self._assign(*pair)
            case _:
                yield target

    def _bind(self, name: str, *targets: str) -> None:
        if any(target.rpartition(".")[2].encode() in self._words for target in targets):
            self._words.add(name.encode())
        before = self._names.maps[0].get(name, frozenset()) if self._branches else frozenset()
        self._names[name] = frozenset(sorted(before.union(targets), key=len)[:_MOST_MEANINGS])

"""What the names in a Python file refer to, as far as imports and assignments show."""

import ast
from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

_PARTIAL = ("functools.partial", "functools.partialmethod")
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


class _Resolver(ast.NodeVisitor):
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
        self.visit(tree)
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
            for node in function.body if isinstance(function.body, list) else [function.body]:
                self.visit(node)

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

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr) -> None:
        if node.value is not None:
            self.visit(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, node.value)

    visit_AnnAssign = visit_NamedExpr = visit_Assign

    def visit_FunctionDef(self, node: _Function) -> None:
        outer = self._holders
        if not isinstance(node, ast.Lambda):
            self._holders = (*outer, node.name)
            for decorator in node.decorator_list:
                self.visit(decorator)
            self._bind(node.name)
        self.visit(node.args)
        self._later.append((node, self._enclosing, self._holders))
        self._holders = outer

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        names, holders = self._names, self._holders
        self._names, self._holders = names.new_child(), (*holders, node.name)
        self.generic_visit(node)
        self._names, self._holders = names, holders
        self._bind(node.name)

    def visit_If(self, node: ast.If | ast.Try) -> None:
        self._branches += 1
        self.generic_visit(node)
        self._branches -= 1

    visit_Try = visit_If

    def visit_Name(self, node: ast.Name | ast.Attribute) -> None:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            self._bind(node.id)
        elif not self._use(node):
            self.generic_visit(node)

    visit_Attribute = visit_Name

    def visit_Call(self, node: ast.Call) -> None:
        callee, arguments = self._meanings(node.func), list(node.args)
        if "getattr" in callee and self._use(node):
            return
        if arguments and not callee.isdisjoint(_PARTIAL) and self._use(arguments[0], node, 1):
            del arguments[0]
        elif not self._use(node.func, node):
            self.visit(node.func)
        for child in (*arguments, *node.keywords):
            self.visit(child)

    def _use(self, node: ast.expr, call: ast.Call | None = None, skipped: int = 0) -> bool:
        targets = self._meanings(node)
        self.found += [Reference(each, node, call, self._holders, skipped) for each in targets]
        return bool(targets) and not (isinstance(node, ast.Call) and call is not None)

    def _meanings(self, node: ast.expr) -> frozenset[str]:
        match node:
            case ast.Name(id=name):
                return self._names.get(name, frozenset([name]))
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name)), *_]
                )
            ):
                return frozenset(f"{each}.{name}" for each in self._meanings(owner))
        return frozenset()

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Name(id=name), ast.Call(func=callee, args=[wrapped, *_]) if not self._meanings(
                callee
            ).isdisjoint(_PARTIAL):
                self._bind(name, *self._meanings(wrapped))
            case ast.Name(id=name), _:
                self._bind(name, *self._meanings(value))
            case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self._assign(*pair)
            case _:
                self.visit(target)

    def _bind(self, name: str, *targets: str) -> None:
        if any(target.rpartition(".")[2].encode() in self._words for target in targets):
            self._words.add(name.encode())
        before = self._names.maps[0].get(name, frozenset()) if self._branches else frozenset()
        # Capped, or `x = x.a` in one branch after another would double them each time.
        self._names[name] = frozenset(sorted(before.union(targets), key=len)[:8])

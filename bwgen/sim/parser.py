"""PTX text to a `Module`. Whatever the text, the only exception is a `Fault`."""

from __future__ import annotations

import re

from bwgen.sim.faults import Fault
from bwgen.sim.syntax import (
    Address,
    Displaced,
    Entry,
    Instruction,
    Module,
    Name,
    Not,
    Operand,
    Pair,
    Register,
    Scope,
    Variable,
    type_bits,
)
from bwgen.sim.tokens import Tokens
from bwgen.sim.values import literal_bits

MAX_VARIABLE_BYTES = 1 << 24
TARGETS = ("sm_90", "sm_90a", "sm_100", "sm_100a", "sm_100f", "sm_103", "sm_103a", "sm_103f")

_SPACES = {"reg", "param", "shared", "local", "const", "global"}
_LINKAGE = {".visible", ".extern", ".weak", ".common"}
_IDENTIFIER = re.compile(r"[A-Za-z_$%][\w$.]*", re.A)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)", re.A)
_SHARED_NAME = re.compile(r"//[ \t]*shared[ \t]+(0x[0-9a-fA-F]{1,8})\.\.(0x[0-9a-fA-F]{1,8})[ \t]+(\S+)")


def parse(text: str) -> Module:
    module = _Parser(text).module()
    headings = _ENTRY.split(text) if len(module.entries) > 1 else [text, *module.entries]
    for heading, symbol in zip(headings[::2], headings[1::2], strict=False):
        if entry := module.entries.get(symbol):
            entry.shared_names = [
                (int(a, 16), int(b, 16), name) for a, b, name in _SHARED_NAME.findall(heading)
            ]
    return module


class _Parser(Tokens):
    def module(self) -> Module:
        module, scope = Module(), Scope()
        while word := self.peek():
            if word in _LINKAGE or self.accept(".version"):
                self.take()
            elif self.accept(".address_size"):
                if self.integer() != 64:
                    raise self.error("only 64-bit addresses are simulated", "unsupported")
            elif self.accept(".target"):
                module.target = self.target()
            elif self.accept(".entry"):
                start, entry = self.position, self.entry(Scope(scope))
                module.entries[entry.symbol] = entry
                module.mentions[entry.symbol] = set(self.words[start : self.position])
            elif self.accept(".func"):
                self.function(module)
            elif word in (".section", ".pragma", ".alias"):
                self.skip_statement()
            else:
                module.variables += self.declaration(scope)
                self.expect(";")
        if not module.target:
            raise Fault("illegal", "the PTX has no `.target`")
        return module

    def target(self) -> str:
        if self.peek() not in TARGETS:
            raise self.error(f"the target {self.found()} is not one of {', '.join(TARGETS)}", "unsupported")
        target = self.take()
        while self.accept(","):
            self.take()
        return target

    def skip_statement(self) -> None:
        """Pass over everything up to a semicolon, or to the end of a body in braces."""
        depth = 0
        while True:
            word = self.take()
            depth += (word == "{") - (word == "}")
            if depth <= 0 and word in (";", "}"):
                return

    def function(self, module: Module) -> None:
        """It never runs, but the shared memory that it declares or names is charged to its callers."""
        start = self.position
        self.skip_statement()
        end, words = self.position, self.words[start : self.position]
        header = words[words.index(")") + 1 :] if words[0] == "(" and ")" in words else words
        module.mentions.setdefault(header[0], set()).update(words)
        for index, word in enumerate(words):
            if word == ".shared" and words[index - 1] in ("{", "}", ";"):
                self.position = start + index
                module.variables += self.declaration(Scope())
        self.position = end

    def identifier(self) -> str:
        if not _IDENTIFIER.fullmatch(self.peek()):
            raise self.error(f"expected a name, found {self.found()}")
        return self.take()

    def entry(self, scope: Scope) -> Entry:
        entry = Entry(self.identifier())
        if self.accept("("):
            while not self.accept(")"):
                entry.parameters += self.declaration(scope, several=False)
                if self.peek() != ")":
                    self.expect(",")
        while self.peek().startswith("."):
            if self.peek() == ".pragma":
                self.skip_statement()
                continue
            name, numbers = self.take()[1:], []
            while self.peek()[:1].isdigit():
                numbers.append(self.integer())
                self.accept(",")
            entry.directives[name] = tuple(numbers)
        self.expect("{")
        self.body(entry, scope)
        return entry

    def body(self, entry: Entry, scope: Scope) -> None:
        scopes, label = [scope], ""
        while scopes:
            word, scope = self.peek(), scopes[-1]
            if self.accept("{"):
                scopes.append(Scope(scope))
                self.check_nesting(len(scopes))
            elif self.accept("}"):
                scopes.pop()
            elif word and self.peek(1) == ":":
                self.label(scope, len(entry.instructions))
                label = word if len(scopes) == 1 else label
            elif word in (".pragma", ".callprototype", ".calltargets"):
                self.skip_statement()
            elif word.startswith("."):
                entry.variables += self.declaration(scope)
                self.expect(";")
            elif not self.accept(";"):
                entry.instructions.append(self.instruction(scope, label))

    def label(self, scope: Scope, index: int) -> None:
        if self.peek() in scope.labels:
            raise self.error(f"the label {self.found()} is defined twice")
        name = self.identifier()
        self.expect(":")
        if not self.accept(".branchtargets"):
            scope.labels[name] = index
            return
        scope.tables[name] = [self.identifier()]
        while self.accept(","):
            scope.tables[name].append(self.identifier())
        self.expect(";")

    def declaration(self, scope: Scope, several: bool = True) -> list[Variable]:
        space, element, align = self.attributes()
        bits, variables = type_bits(element) or 0, []
        while True:
            name = self.identifier()
            if space != "reg":
                variables.append(self.variable(name, space, element, align))
                scope.names[name] = variables[-1]
            elif self.accept("<"):
                scope.ranges[name] = self._unary(0), bits
                self.expect(">")
            else:
                scope.names[name] = Register(name, bits)
            if not (several and self.accept(",")):
                return variables

    def attributes(self) -> tuple[str, str, int]:
        """A declaration's state space, type and alignment."""
        words: list[str] = []
        align = 1
        while self.peek().startswith("."):
            words += self.take()[1:].split(".")
            if words[-1] == "align":
                number = self._unary(0)
                align = align if "ptr" in words else number  # after .ptr it describes the pointee
        element = next((word for word in words if type_bits(word)), None)
        if not words or words[0] not in _SPACES or element is None:
            raise self.error(f"expected a declaration with a state space and a type, found {self.found()}")
        if "v2" in words or "v4" in words:
            raise self.error("variables of vector type are not simulated", "unsupported")
        if not 0 < align <= 1 << 16 or align & align - 1:
            raise self.error(f"an alignment of {align} is not a power of two up to 65536")
        return words[0], element, align

    def variable(self, name: str, space: str, element: str, align: int) -> Variable:
        size = width = max(1, (type_bits(element) or 0) // 8)
        while self.accept("["):
            size *= 0 if self.peek() == "]" else self.integer()
            self.expect("]")
            if not 0 <= size <= MAX_VARIABLE_BYTES:
                raise self.error(f"`{name}` is past the limit of {MAX_VARIABLE_BYTES} bytes", "unsupported")
        initial = bytearray()
        if self.accept("="):
            while self.peek() != ";":
                if self.peek() in ("{", "}", ","):
                    self.take()
                else:
                    initial += literal_bits(self.literal(), element).to_bytes(width, "little")
        return Variable(name, space, max(size, len(initial)), max(align, width), bytes(initial))

    def instruction(self, scope: Scope, label: str) -> Instruction:
        start = self.position
        guard = self.operand(scope, 0) if self.accept("@") else None
        opcode = self.take()
        if not opcode[0].isalpha():
            self.position -= 1
            raise self.error(f"expected an instruction, found {self.found()}")
        while self.peek().startswith("."):
            opcode += self.take()
        if opcode.partition(".")[0] == "call":  # its operands have a syntax of their own, and it never runs
            self.skip_statement()
            operands: tuple[Operand, ...] = ()
        else:
            operands = self.operands(scope, ";", 0)
        return Instruction(self.site(start, label), scope, guard, tuple(opcode.split(".")), operands)

    def operands(self, scope: Scope, end: str, depth: int) -> tuple[Operand, ...]:
        found: list[Operand] = []
        while not self.accept(end):
            if found and not self.accept(","):
                raise self.error(f"expected `,` or `{end}`, found {self.found()}")
            operand = self.operand(scope, depth)
            found.append(Pair(operand, self.operand(scope, depth)) if self.accept("|") else operand)
        return tuple(found)

    def operand(self, scope: Scope, depth: int) -> Operand:
        self.check_nesting(depth)
        word = self.peek()
        if known := scope.find(word):
            self.position += 1
            offset = self.offset() if isinstance(known, Variable) else 0
            return Displaced(known, offset) if isinstance(known, Variable) and offset else known
        if self.accept("{"):
            return self.operands(scope, "}", depth + 1)
        if self.accept("["):
            return self.address(scope, depth + 1)
        if word == "!" and scope.find(self.peek(1)):
            self.take()
            return Not(self.operand(scope, depth + 1))
        if word != "WARP_SZ" and _IDENTIFIER.fullmatch(word):
            return Name(self.take())
        return self.literal()

    def offset(self) -> int:
        return self.integer() if self.accept("+") or self.peek() == "-" else 0

    def address(self, scope: Scope, depth: int) -> Address:
        base, offset = self.operand(scope, depth), self.offset()
        coordinates: tuple[Operand, ...] = ()
        if self.accept(","):
            self.expect("{")
            coordinates = self.operands(scope, "}", depth + 1)
        self.expect("]")
        return Address(base, offset, coordinates)

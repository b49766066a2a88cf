"""Read PTX, the GPU's assembly language, into one flat list of instructions with every call written out."""

import itertools
import re
from dataclasses import dataclass, field

import numpy as np

from gpulab.lockstep.machine.source_lines import Location, SourceLine

ARCHITECTURE = 90  # kernels are compiled for an H100
TOKEN = re.compile(r"\.loc\s[^\n]*|[{}]|[\w$]+:|\S[^;]*;")
NAME = re.compile(r"(?<![\w.])[%$A-Za-z_][\w$]*")
FUNCTION = re.compile(
    r"\.(?:entry|func)\s*(?:\((?P<result>[^)]*)\))?\s*(?P<name>[\w$]+)\s*\((?P<inputs>[^)]*)\)[^;{]*{"
)
VARIABLE = re.compile(
    r"(?:\.extern |\.visible |\.weak )?\.(?P<space>global|const|shared|local|param)\s+(?:\.align \d+\s+)?"
    r"\.[a-z](?P<bits>\d+)\s+(?:\.ptr\s+(?:\.\w+\s+)?\.align \d+\s+)?"
    r"(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?: = {?(?P<values>[^;}]*))?"
)
REGISTERS = re.compile(r"\.reg\s*\.(?P<kind>\w+)\s+(?P<names>[^;]*)")
COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>[\w.:]+)\s*(?P<operands>.*);", re.DOTALL)
RECURSION = "call (recursion: write a loop instead)"  # no step has this opcode, since its copies would never end

Scope = list["str | Scope"]  # the statements between two braces


@dataclass
class Instruction:
    opcode: str  # such as "ld.global.f32"; "label" marks a place that a branch can name
    operands: list[str]
    guard: str = ""  # a predicate such as "%p1" or "!%p1": only the threads in which it holds take part
    locations: tuple[Location, ...] = ()
    line: SourceLine = SourceLine("", 0)
    is_ours: bool = False  # added for a check, and so not counted
    is_merged: bool = False  # an atomic that the assembler makes once for a warp
    is_gather: bool = False  # a read whose address comes from data


@dataclass
class Variable:
    name: str  # as it was declared
    space: str  # "global", "const", "shared", "local" or "param"
    size: int  # in bytes
    initial: bytes = b""


@dataclass
class Listing:
    """One kernel. Registers, variables and labels are renamed, so that a name means one thing throughout."""

    instructions: list[Instruction] = field(default_factory=list)
    registers: dict[str, str] = field(default_factory=dict)  # the type of each
    variables: dict[str, Variable] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)  # the variables that hold the launch's arguments


def literal_bits(text: str) -> int:
    """PTX writes a float as its bits, in hexadecimal after 0f or 0d."""
    return int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0) % 2**64


def read_variable(declaration: re.Match[str], dynamic_shared_bytes: int) -> Variable:
    itemsize = int(declaration["bits"]) // 8
    size = dynamic_shared_bytes if declaration["count"] == "" else itemsize * int(declaration["count"] or 1)
    if re.search(r"(^|, )[^-\d]", declaration["values"] or ""):
        raise NotImplementedError(f"lockstep cannot start `{declaration['name']}` with addresses as its values")
    values = [literal_bits(value.strip()) for value in (declaration["values"] or "").split(",") if value]
    initial = np.array(values, np.uint64).astype(f"u{itemsize}").tobytes()
    return Variable(declaration["name"], declaration["space"], size, initial)


def read_scope(text: str, start: int) -> Scope:
    """The statements from `start` to the closing brace, with inner scopes as inner lists."""
    open_scopes: list[Scope] = [[]]
    for token in TOKEN.finditer(text, start):
        if token[0] == "{":
            open_scopes.append([])
        elif token[0] != "}":
            open_scopes[-1].append(token[0])
        elif len(open_scopes) > 1:
            inner = open_scopes.pop()
            open_scopes[-1].append(inner)
        else:
            break
    return open_scopes[0]


class Reader:
    def __init__(self, text: str, dynamic_shared_bytes: int) -> None:
        self.text, self.dynamic_shared_bytes = COMMENT.sub("", text), dynamic_shared_bytes
        self.functions = {function["name"]: function for function in FUNCTION.finditer(self.text)}
        outermost = filter(None, map(VARIABLE.match, self.text.splitlines()))
        self.module_variables = {declaration["name"]: declaration for declaration in outermost}
        self.listing, self.serial_numbers = Listing(), itertools.count()
        self.locations: list[Location] = []  # since the last instruction
        self.calling: list[str] = []  # the functions that are being written out

    def read_kernel(self, entry: str) -> Listing:
        function = self.functions[entry]
        names = self.declare([parameter.strip() for parameter in function["inputs"].split(",")])
        self.listing.parameters = list(names.values())
        for name in self.listing.parameters:
            self.listing.variables[name].space = "param"
        self.add_scope(read_scope(self.text, function.end()), names)
        return self.listing

    def declare(self, scope: Scope | list[str]) -> dict[str, str]:
        """A new name for each label, register and variable that a scope declares."""
        names, suffix = {}, f"__{next(self.serial_numbers)}"
        for statement in scope:
            if isinstance(statement, list):
                continue
            if statement.endswith(":"):
                names[statement[:-1]] = statement[:-1] + suffix
            elif registers := REGISTERS.match(statement):
                for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", registers["names"]):
                    for name in [f"{stem}{number}" for number in range(int(count))] if count else [stem]:
                        names[name] = name + suffix
                        self.listing.registers[name + suffix] = registers["kind"]
            elif declaration := VARIABLE.match(statement):
                variable = read_variable(declaration, self.dynamic_shared_bytes)
                if variable.space == "param":  # the arguments of a call are each thread's own
                    variable.space = "local"
                names[variable.name] = variable.name + suffix
                self.listing.variables[variable.name + suffix] = variable
        return names

    def add_scope(self, scope: Scope, outer_names: dict[str, str], way_back: str | None = None) -> None:
        names = outer_names | self.declare(scope)
        for statement in scope:
            if isinstance(statement, list):
                self.add_scope(statement, names, way_back)
            elif statement.endswith(":"):
                self.listing.instructions.append(Instruction("label", [names[statement[:-1]]]))
            elif re.match(r"\.loc\s", statement):
                self.locations.append(Location.read(statement))
            elif not statement.startswith("."):
                self.add_instruction(statement, names, way_back)

    def add_instruction(self, statement: str, names: dict[str, str], way_back: str | None) -> None:
        def renamed(text: str) -> str:
            return NAME.sub(lambda word: names.get(word[0], word[0]), text)

        parts = INSTRUCTION.fullmatch(statement)
        assert parts is not None, statement
        for word in NAME.findall(parts["operands"]):  # Warp's headers declare many that no kernel uses
            if word in self.module_variables:
                self.listing.variables[word] = read_variable(self.module_variables[word], self.dynamic_shared_bytes)
        operands = re.findall(r"{[^}]*}|\([^)]*\)|\[[^]]*]|[^,\s]+", renamed(parts["operands"]))
        instruction = Instruction(parts["opcode"], operands, renamed(parts["guard"] or ""), tuple(self.locations))
        self.locations = []
        self.listing.instructions.append(instruction)
        if instruction.opcode == "ret" and way_back:
            instruction.opcode, instruction.operands = "bra", [way_back]
        elif instruction.opcode.startswith("call"):
            self.write_out(instruction)

    def write_out(self, call: Instruction) -> None:
        """Turn a call into a jump to a copy of the function. One without a body, such as `vprintf`, stays a call."""
        callee = next(operand for operand in call.operands if not operand.startswith("("))
        passed = [name for operand in call.operands if operand != callee for name in NAME.findall(operand)]
        if callee not in self.functions:
            call.opcode, call.operands = f"call {callee}", passed
            return
        if callee in self.calling:
            call.opcode, call.operands = RECURSION, []
            return
        function = self.functions[callee]
        self.calling.append(callee)
        declared = [match["name"] for match in VARIABLE.finditer(f"{function['result']} {function['inputs']}")]
        start, way_back = (f"{callee}__{next(self.serial_numbers)}" for _ in range(2))
        call.opcode, call.operands = "bra", [start]
        self.listing.instructions += [Instruction("bra", [way_back]), Instruction("label", [start])]
        self.add_scope(read_scope(self.text, function.end()), dict(zip(declared, passed, strict=True)), way_back)
        self.listing.instructions.append(Instruction("label", [way_back]))
        self.calling.pop()

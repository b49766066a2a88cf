"""Refuse a sum that was given no first value. The compiler notices that only where no loop is involved.

This reads the text, and lets pass whatever might set the variable. What it misses starts as NaN or -1 in lockstep.
"""

import re

from gpulab.lockstep.cuda_c.source import Source

INDICES = r"(?:\s*\[[^\[\]]*\])*"
BRACE_OR_DECLARATION = re.compile(r"[{}]|(?<=[;{}])\s*(float|double|int|unsigned|long)\s+([^;(){}]*)(?=;)")
WITHOUT_A_VALUE = re.compile(rf"\s*(\w+)({INDICES})\s*")
BEFORE_STATEMENTS = (")", "else", "do")  # other braces may hold a struct's members, which are set elsewhere


def rest_of_block(code: str, start: int) -> str:
    depth = 0
    for brace in re.compile("[{}]").finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if depth < 0:
            return code[start : brace.start()]
    return code[start:]


def is_only_updated(name: str, indices: str, scope: str) -> bool:
    """Whether its first use is like `s += x`, `s++` or `s = fmaxf(s, x)`, and nothing later could give it a value."""
    word = rf"(?<![\w.])(?<!->){name}\b"
    place = word + INDICES
    update = re.compile(rf"{place}\s*(?:[-+*/|^]=|\+\+|--|=\s*(?:f?(?:min|max)f?\()?{place}\s*[-+*/,])")
    first = re.search(word, scope)
    if not first or not update.match(scope, first.start()):
        return False
    assigned, pointed_at, passed = rf"{place}\s*=(?!=)", rf"&[\s(]*{word}", rf"[(,=?:]\s*{place}\s*[,)]"
    as_pointer = [rf"{place}(?<!\])(?!\s*\[)"] if indices else []
    return not re.search("|".join([assigned, pointed_at, passed, *as_pointer]), update.sub("", scope))


def check_sums(source: Source) -> None:
    code = source.code()
    macros = " ".join(re.findall(r"#\s*define(?:.*\\\n)*.*", code))
    holds_statements = [False]  # for each brace that is open
    for found in BRACE_OR_DECLARATION.finditer(code):
        if found[0] == "{":
            holds_statements.append(code[: found.start()].rstrip().endswith(BEFORE_STATEMENTS))
        elif found[0] == "}":
            holds_statements = holds_statements[:-1] or [False]  # an `#if` can leave braces unpaired
        elif holds_statements[-1]:
            for unset in filter(None, map(WITHOUT_A_VALUE.fullmatch, found[2].split(","))):
                name, indices = unset.groups()
                in_a_macro = re.search(rf"\b{name}\b", macros)
                if not in_a_macro and is_only_updated(name, indices, rest_of_block(code, found.end())):
                    line = source.line(1 + code.count("\n", 0, found.start(1)))
                    first_value = "{}" if indices else "0"
                    raise ValueError(
                        f"{source.name}: `{name}` is used before its value is set\n    {line}\n"
                        f"C does not start a variable at zero. Write `{found[1]} {name}{indices} = {first_value};`, "
                        "or give it another first value."
                    )

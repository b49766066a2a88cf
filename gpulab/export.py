"""Join a layer's source files into one that can be pasted anywhere."""

import ast
import io
import re
import sys
import tokenize

from gpulab.bundle import BUNDLE, PACKAGE

SEARCH = ("search/cpu", "search/launch", "search/checks", "search/packs", "search/tally", "search/cells")
BALL_QUERY = ("search/tree", "balls", "ball_cells", "ball_nearest", "point_index", "ball_ops", "ball_query")
NEIGHBOR_LIST = ("lattice", "neighbor_pairs", "neighbor_cells", "neighbor_op", "neighbor_skin", "neighbor_list")
LAYERS = {
    "ball_query": SEARCH + BALL_QUERY,
    "neighbor_list": SEARCH + NEIGHBOR_LIST,
    "layer_norm": ("layer_norm_triton", "layer_norm"),
}


def defined_names(statements: list[ast.stmt]) -> set[str]:
    names = set()
    for node in statements:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.For)):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names |= {part.id for part in ast.walk(target) if isinstance(part, ast.Name)}
            names |= defined_names(getattr(node, "body", []))
    return names


def with_underscores(source: str, names: set[str]) -> str:
    """Hide helpers, so that a notebook's own `launch` or `LANES` cannot break the layer."""
    lines, tokens = source.splitlines(keepends=True), list(tokenize.generate_tokens(io.StringIO(source).readline))
    for before, token in reversed(list(zip(tokens, tokens[1:], strict=False))):
        (row, start), end = token.start, token.end[1]
        text = token.string
        if token.type == tokenize.NAME and text in names and before.string != ".":
            text = "_" + text
        elif token.type == tokenize.STRING and text[0] == "f":  # one token in Python 3.11
            text = re.sub(r"(?<={)\w+", lambda word: "_" * (word[0] in names) + word[0], text)
        if text != token.string:
            lines[row - 1] = lines[row - 1][:start] + text + lines[row - 1][end:]
    return "".join(lines)


def import_block(statements: list[ast.Import | ast.ImportFrom]) -> str:
    imports: dict[tuple[bool, bool, str], set[str]] = {}
    for statement in statements:
        for alias in statement.names:
            module = getattr(statement, "module", alias.name)
            if not module.startswith("gpulab"):
                key = module.split(".")[0] not in sys.stdlib_module_names, isinstance(statement, ast.ImportFrom), module
                imports.setdefault(key, set()).add(ast.unparse(alias))
    lines = {False: "", True: ""}
    for (installed, is_from, module), names in sorted(imports.items()):
        lines[installed] += f"from {module} " * is_from + f"import {', '.join(sorted(names))}\n"
    return "\n".join(lines.values())


def export_layer(layer: str) -> str:
    sections, statements, helpers, public = [], [], set(), []
    for name in LAYERS[layer]:
        source = (PACKAGE / "layers" / f"{name}.py").read_text(encoding="utf-8")
        module, lines = ast.parse(source), source.splitlines(keepends=True)
        helpers |= defined_names(module.body)
        for node in reversed(module.body):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                statements.append(node)
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                public += ast.literal_eval(node.value)
            elif node is not module.body[0]:
                continue
            del lines[node.lineno - 1 : node.end_lineno]
        sections.append(f"# {'=' * 100}\n{as_comment(ast.get_docstring(module) or '')}\n\n{''.join(lines).strip()}\n")

    pins = dict(line.split("==") for line in (BUNDLE / "constraints.txt").read_text().splitlines() if "==" in line)
    needs = ["torch"] if layer == "layer_norm" else ["torch", "warp-lang", "numpy"]
    header = (
        f"{layer} from gpulab, in one file. It defines {', '.join(public)}.\n"
        f"Tested with {', '.join(f'{name} {pins[name]}' for name in needs)}.\n\n{(BUNDLE / 'LICENSE').read_text()}"
    )
    body = with_underscores("\n\n".join(sections), helpers - set(public))
    return f"{as_comment(header)}\n\n{import_block(statements)}\n{body}"


def as_comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in text.strip().splitlines())

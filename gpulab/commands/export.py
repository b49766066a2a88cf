"""Join a layer's source files into one that can be pasted anywhere."""

import ast
import io
import re
import sys
import tokenize
from collections.abc import Iterable
from typing import NamedTuple

from gpulab import __version__
from gpulab.bundle import BUNDLE, PACKAGE

LAYERS = {  # and how each is used
    "ball_query": "indices, counts, truncated = ball_query(points, queries, radius=0.1, max_points=32)",
    "neighbor_list": "edge_index, shifts, vectors, distances, num_pairs = neighbor_list(positions, 5.0, cell=cell)",
    "layer_norm": "norm = LayerNorm(128)  # in place of nn.LayerNorm(128)",
}
WARP_CHECK = """
if tuple(map(int, wp.__version__.split(".")[:2])) < (1, 20):
    raise ImportError(f"This file needs warp-lang 1.20 or newer, but {wp.__version__} is installed.")
"""


class Source(NamedTuple):
    about: str  # the docstring
    imports: list[ast.Import | ast.ImportFrom]
    public: list[str]
    names: set[str]  # all that it defines
    code: str  # the rest of the file


def defined_names(statements: list[ast.stmt]) -> set[str]:
    names = set()
    for node in statements:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, (ast.Assign, ast.For)) or (isinstance(node, ast.AnnAssign) and node.value):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names |= {part.id for part in ast.walk(target) if isinstance(part, ast.Name)}
            names |= defined_names(getattr(node, "body", []))
    return names


def used_names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def names_used_by(sources: Iterable[Source]) -> set[str]:
    return {name for source in sources for name in used_names(ast.parse(source.code))}


def with_underscores(source: str, names: set[str]) -> str:
    """Hide helpers, so that a notebook's own `launch` or `LANES` cannot break the layer."""
    lines, tokens = source.splitlines(keepends=True), list(tokenize.generate_tokens(io.StringIO(source).readline))
    for before, token in reversed(list(zip([tokens[-1], *tokens], tokens, strict=False))):
        (row, start), end = token.start, token.end[1]
        text = token.string
        if token.type == tokenize.NAME and text in names and before.string != ".":
            text = "_" + text
        elif token.type == tokenize.STRING and text[0] == "f":  # one token in Python 3.11
            text = re.sub(r"(?<={)\w+", lambda word: "_" * (word[0] in names) + word[0], text)
        if text != token.string:
            lines[row - 1] = lines[row - 1][:start] + text + lines[row - 1][end:]
    return "".join(lines)


def import_block(sources: list[Source]) -> str:
    """What the code uses from outside gpulab."""
    imports: dict[tuple[bool, bool, str], set[str]] = {}
    used = names_used_by(sources)
    for statement in (statement for source in sources for statement in source.imports):
        for alias in statement.names:
            module = getattr(statement, "module", alias.name)
            if not module.startswith("gpulab") and (alias.asname or alias.name.split(".")[0]) in used:
                key = module.split(".")[0] not in sys.stdlib_module_names, isinstance(statement, ast.ImportFrom), module
                imports.setdefault(key, set()).add(ast.unparse(alias))
    lines = {False: "", True: ""}
    for (installed, is_from, module), names in sorted(imports.items()):
        lines[installed] += f"from {module} " * is_from + f"import {', '.join(sorted(names))}\n"
    return "\n".join(lines.values())


def read_source(name: str) -> Source:
    path = PACKAGE.parent.joinpath(*name.split("."))
    text = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")
    module, lines = ast.parse(text), text.splitlines(keepends=True)
    imports, public = [], []
    for node in reversed(module.body):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            imports.append(node)
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            public = ast.literal_eval(node.value)
        elif node is not module.body[0]:
            continue
        del lines[node.lineno - 1 : node.end_lineno]
    about = ast.get_docstring(module) or ""
    about = about.split("\n\n")[0] if path.is_dir() else about  # the rest is a guide to the folder
    return Source(about, imports, public, defined_names(module.body), "".join(lines).strip())


def gather(name: str, sources: dict[str, Source]) -> None:
    """Add a module to `sources`, after all the modules of gpulab that it imports."""
    if name in sources:
        return
    source = read_source(name)
    for module in (getattr(statement, "module", "") for statement in source.imports):
        if module.startswith("gpulab"):
            gather(module, sources)
    sources[name] = source


def only_needed(source: Source, needed: set[str]) -> Source:
    """Without the definitions that lead to none of these names."""
    lines = source.code.splitlines(keepends=True)
    for node in reversed(ast.parse(source.code).body):  # each uses only those above it
        if defined_names([node]) & needed:
            needed = needed | used_names(node)
        else:
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            del lines[first - 1 : node.end_lineno]
    return source._replace(code=re.sub(r"\n{4,}", "\n\n\n", "".join(lines)).strip())


def as_comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in text.strip().splitlines())


def opening(layer: str, sources: list[Source], about: str) -> str:
    """What the file is and how it is used, its imports, and the check of Warp's version."""
    imports = import_block(sources)
    uses_warp = "import warp as wp" in imports
    pins = dict(re.findall(r"^(\S+)==(\S+)", (BUNDLE / "constraints.txt").read_text(), re.MULTILINE))
    tested = " and ".join(f"{name} {pins[name]}" for name in ["torch", "warp-lang"][: 1 + uses_warp])
    copyright_line = next(line for line in (BUNDLE / "LICENSE").read_text().splitlines() if "Copyright" in line)
    header = (
        f"{layer} from gpulab {__version__}, tested with {tested}.\n"
        f"{copyright_line}. MIT License.\n\n    {LAYERS[layer]}\n\n{about}"
    )
    return f"{as_comment(header)}\n\n{imports}{WARP_CHECK * uses_warp}"


def export_layer(layer: str) -> str:
    modules: dict[str, Source] = {}
    gather(f"gpulab.layers.{layer}", modules)
    for path in sorted((PACKAGE / "layers" / layer).glob("[a-z]*.py")):  # those that build on the public call
        gather(f"gpulab.layers.{layer}.{path.stem}", modules)
    # A pasted layer should not break when torch moves a name that only the rest of gpulab needs.
    internals = modules.pop("gpulab.layers.torch_internals")
    sources = [only_needed(internals, names_used_by(modules.values())), *modules.values()]
    public = sorted(name for source in sources for name in source.public)
    contents = f"It defines {', '.join(public)}. Its parts, from the helpers up:\n"
    sections = []
    for number, source in enumerate(sources, 1):
        contents += f"{number:>3}. {re.split(r'[.:] |[.]$', source.about, maxsplit=1, flags=re.MULTILINE)[0]}\n"
        sections.append(f"# == Part {number} {'=' * 90}\n{as_comment(source.about)}\n\n{source.code}\n")
    helpers = {name for source in sources for name in source.names} - set(public)
    return opening(layer, sources, contents) + "\n\n" + with_underscores("\n\n".join(sections), helpers)


def export_short(layer: str) -> str:
    source = read_source(f"gpulab.short.{layer}")
    code = with_underscores(source.code, source.names - set(source.public))
    return f"{opening(layer, [source], source.about)}\n{code}\n"


def run(layer: str, short: bool) -> int:
    print(export_short(layer) if short else export_layer(layer), end="")
    return 0

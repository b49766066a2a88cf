"""What Warp and its C++ compilers say about a beginner's slips, in plain words, and what to write instead."""

import re

REWORDINGS = {  # applied in turn
    # Types, as the reader writes them.
    r" \(aka '[^']*'\)|\bconst |\bwp::|warp\._src\.\w+\.|\bbuiltins\.": "",
    r"<class '([\w.]+)'>": r"\1",
    r"wp\.ref\[(.*?)\]": r"\1",
    r"\bvec_t<(\d+)U?, float(32)?>": r"vec\1f",
    r"\barray_t<(.*?)>|\barray\(ndim=1, dtype=(\w+)\)": r"array[\1\2]",
    r"\barray\(ndim=(\d), dtype=(\w+)\)": r"array\1d[\2]",
    r"\b(vec\d|mat\d\d)f\b": r"\1",
    r"<slice_t object at \w+>": "a slice",
    r"\bshape_t\b": "shape",
    r"^Error,? ": "",
    # Messages that speak of Warp's insides.
    r"^Input types must be the same, got \['(\w+)', '(\w+)'\]": r"it mixes \1 and \2",
    r"^Object and coefficient must have the same scalar type.*": "it mixes a vector and a number of another type",
    r"^array_store\(\) value argument type \((.*)\) must .* \((.*)\)": r"it stores \1 in an array of \2",
    r"^(atomic_\w+)\(\) value argument type \((.*)\) must .* \((.*)\)": r"its \1 puts \2 in an array of \3",
    r"^where\(\) true value type \((.*)\) must .* \((.*)\)": r"a value is \1 in one branch, and \2 in the other",
    r"^mutating a constant (\w+) .*": r"a loop changes `\1`, which Warp took for a constant",
    r"^assigning to existing symbol (\w+) \((.*)\) with .* \((.*)\)": r"`\1` is \2, and cannot become \3",
    r"^Couldn't find function overload for '(\w+)' .*: \[(.*)\]": r"`\1` cannot take (\2)",
    r"^`unot`": "`not`",
    r"^`bit_xor`": "`^`",
    r"^`pow`": "`**`",
    r"^`iter_next` cannot take \((.*)\)": r"a `for` cannot go over \1",
    r"^`extract` cannot take \((\w+), .*": r"it indexes a value of type \1",
    r"^`array_store` cannot take .*|^Expected to call `address\(\)`.*": "an array's index must be an int",
    r"^`atomic_\w+` cannot take \(array\w*\[\w+\], (?:int32, )*float\d+, .*": "an array's index must be an int",
    r"^Could not find function (\S+) as a built-in.*": r"`\1` is not a function that a kernel can call",
    r"^Referencing undefined symbol: (\w+)": r"`\1` is not defined",
    r"^Invalid external reference type: (.*)": r"it uses a Python object from outside the kernel, of type \1",
    r"<module '(\w+)'.*>": r"\1",
    r"^object of type 'Var' has no len\(\)": "a shape or a vector cannot be unpacked in a kernel",
    r"^'Reference' object has no attribute.*": "the function needs a variable, and gets an array's element",
    r"^'int' object has no attribute 'type'": "a vector has no such attribute",
    r"^'Function' object has no attribute 'type'": "a function is used as a value",
    r"^'NoneType' object has no attribute 'type'": "it uses the result of a function that returns nothing",
    r"^'list' object has no attribute 'type'": "it uses the several results of a function as one",
    r"^maximum recursion depth.*": "a function calls itself",
    r"^(tid\(\) may only be called from a Warp kernel)(?s:.*)": r"\1",
    r"^'\w+': (Warp kernels cannot return values).*": r"\1",
    r"^List constructs are not supported.*": "Construct `ast.List` not supported",
    r"^ast\.(Not)?In$": "kernels do not have `in`",
    r"^Construct `ast\.JoinedStr`.*": "kernels do not have f-strings",
    r"^Construct `ast\.(\w+Comp|GeneratorExp)`.*": "kernels do not have comprehensions",
    r"^Construct `ast\.AnnAssign`.*": "a kernel's variables take no annotations",
    r"^Construct `ast\.(\w+)`.*": r"kernels do not have Python's `\1`",
    # The C++ compilers: clang for the CPU, and NVRTC for CUDA.
    r"^invalid operands to binary expression \('(.*)' and '(.*)'\)": r"it compares \1 with \2",
    r"^no operator \"[<>=!]+\" matches .*operand types are: (.*) [<>=!]+ (.*)": r"it compares \1 with \2",
    r"^(?:value of type|assigning to 'bool' from incompatible type) '([^']*)'.*": r"it uses \1 as true or false",
    r"^no suitable conversion function from \"(.*)\" to \"\w*bool\".*": r"it uses \1 as true or false",
    r"^.*identifier ['\"](?:_idx|task_index|dim)['\"].*": "tid() may only be called from a Warp kernel",
    r"^expression must have bool type.*": "it uses a vector or the like as true or false",
}

# The patterns search the cause, then the reader's line, and then the lines above it, going upward.
INT_AND_FLOAT = r"\A.*(?:\bint32\b.*\bfloat32|\bfloat32\b.*\bint32|mixes a vector|expected to be of the type `float32)"
WHOLE_NUMBER = r"(?:[-+*/=,(]|else|return) ?(\d+)(?![\w.,])(?![^\[\n]*\])"  # and not one that may be an index
BY_ELEMENT = "A thread works on single elements, as in `a[i]`, or `a[i, j]` in two dimensions."
CURES = {
    # Variables.
    r"\A(?:it mixes int32 and float32\n(\w+) (?:[-+*/]=|= .*\b\1\b))(?s:.*?)\n\1 = (?:int\()?(-?\d+)\)?(?: *#.*)?\n": (
        r"`\1` starts as an int, and a variable keeps its type. Start it with `\1 = float(\2.0)`."
    ),
    r"\Aa loop changes `(\w+)`.*\n.*(?s:.*?)\n\1 ?= ?(-?\d+)(?: *#.*)?\n": r"Start it with `\1 = int(\2)`.",
    r"\Aa loop changes `(\w+)`.*\n.*(?s:.*?)\n\1 ?= ?(True|False)": r"Start it with `\1 = bool(\2)`.",
    r"\Aa loop changes `(\w+)`.*\n.*(?s:.*?)\n\1 ?= ?(-?[\d.][\w.+-]*|-?\w+\.inf)": (
        r"Start it with `\1 = float(\2)`."
    ),
    r"\Aa loop changes `(\w+)`": r"Give its first value a type, as in `\1 = int(...)` or `\1 = float(...)`.",
    r"\A`(\w+)` is int32, and cannot become float32": r"A variable keeps its type. Start it as in `\1 = float(0.0)`.",
    r"\A`\w+` is \w+, and cannot become": "A variable keeps its type. Use a new name for the new value.",
    r"\Aa value is \w+ in one branch": "Give it one type in both. A plain `0` is an int, and `0.0` a float.",
    r"\Afunction returned different types": "Return one type everywhere. A plain `0` is an int, and `0.0` a float.",
    r"\A`(\w+)` is not defined": r"Check its spelling. Set `\1` before this line, or pass it as an argument.",
    r"\A.*from outside the kernel": "Only numbers and vectors get in that way. Pass a tensor as a `wp.array` argument.",
    r"\A.*numpy\.(float|int)\d": r"Make the NumPy number a Python one outside the kernel, with `\1(...)`.",
    r"\A.*take no annotations": "The first value sets the type, as in `x = float(0.0)`.",
    r"\AAssigning the same value": "Set each variable on a line of its own.",
    # Indices and loops.
    r"\Aan array's index.*\n.*\[[^\]]*:": "Let each thread write its own element, as in `a[i] = 0.0`.",
    r"\Aan array's index": "Convert a float with `int(x)`, or `int(wp.floor(x))` if it can be negative.",
    r"\A.*number of indices": "A `wp.array` takes `a[i]`, a `wp.array2d` `a[i, j]`, and one of vectors `a[i][0]`.",
    r"\Ait indexes a value": "That is one number already. Drop the index, or declare the argument as an array.",
    r"\ATuple index": "Use a vector, as in `wp.vec3(1.0, 2.0, 3.0)`, which takes any index.",
    r"\Aa `for` cannot|\A`(enumerate|zip)` is not": "Loop over indices, as in `for j in range(a.shape[0]):`.",
    r"\A`range` cannot": "It takes ints, as in `range(a.shape[0])` or `range(int(x))`.",
    r"\A.*\bshape\b[),\n]|\A`(\w+\.shape|size|numel|ndim)` is not": "An array's length is `a.shape[0]`.",
    r"\A`len` cannot": "`len` takes an array, or a vector. Leave out the index.",
    r"\A.*cannot be unpacked": "Take its parts one by one, with `[0]` and `[1]`.",
    # Tiles, vectors, and whole arrays.
    r"\A.*\btile\(shape=\(1,\)": "That is a tile of one number. Take it out with `[0]`, as in `wp.tile_sum(t)[0]`.",
    r"\A`atomic_(\w+)` cannot": r"Pass the array and the index apart, as in `wp.atomic_\1(a, i, value)`.",
    r"\A(?:`(?:add|sub|mul|div|\*\*)` cannot|it compares|it stores).*array\d?d?\[": BY_ELEMENT,
    r"\Ait compares.*vec": "Compare numbers: a length, as in `wp.length(v) < radius`, or one part, as in `v[0] < x`.",
    r"\Ait uses .* as true or false|\A`not` cannot": "Test a number, as in `wp.length(v) > 0.0` or `v[0] > 0.0`.",
    r"\A`(mul|div)` cannot take \(vec\w+, vec": r"Write `wp.cw_\1(u, v)` to go part by part, or `wp.dot(u, v)`.",
    r"\A`(?:add|sub)` cannot take \(\w+32, (vec\d)\)\n(\w+) ?(?:[-+]=|= ?\2\b)": (
        r"`\2` starts as a number, and a variable keeps its type. Start it with `\2 = wp.\1(0.0)`."
    ),
    r"\A`(add|sub)` cannot take.*vec": "Make the number a vector: `wp.vec3(x)` holds it three times.",
    r"\A`\*\*` cannot take \(vec": "The squared length is `wp.length_sq(v)`, and the squared parts `wp.cw_mul(v, v)`.",
    r"\Ait stores \w+ in an array of vec|\Ait stores tuple": "Make a vector, as in `wp.vec3(x, y, z)`.",
    r"\Ait stores tile": "Store a tile with `wp.tile_store`, or one of its elements, as in `t[0]`.",
    r"\Ait stores vec|\A`\w+` cannot take \(vec\w+\)\n(?!.*\bdot\()": (
        "That needs one number: a part, as in `v[0]`, or the length, `wp.length(v)`."
    ),
    r"\Aincompatible number of values": "Give a value for each part, as in `wp.vec3(x, y, z)`, or one for all.",
    r"\A`(?:[\w.]+\.)?norm` is not|\Aa vector has no such": "A vector's length is `wp.length(v)`.",
    r"\A`(?:\w+\.)?(?:sum|mean)` is not|\A`(?:min|max)` cannot take \(array": (
        "Go over the elements in a loop, or let each thread call `wp.atomic_add`, `wp.atomic_max` or the like."
    ),
    r"\A`\w+` cannot take.*array\d?d?\[": BY_ELEMENT,
    r"\A`(length|dot|cross|normalize)\w*` cannot": "It takes vectors, as in `wp.length(v)` and `wp.dot(u, v)`.",
    # Numbers.
    r"\A.*(float64.*(float|int)32|(float|int)32.*float64)": (
        "Convert one side, as in `wp.float64(x)`. A plain `2.0` is a float32, so write `wp.float64(2.0)`."
    ),
    r"\A`\*\*` cannot": "It takes two floats. Write `x * x`, or `x ** 2.0`.",
    r"\A`\^` cannot take \(float": "`^` is not a power. Write `x * x`, or `x ** 2.0`.",
    r"\A`float` cannot take \(str": "Infinity is `float(wp.inf)`.",
    r"\A`round` cannot take \(\w+, ": "It rounds to whole numbers only, as in `wp.round(100.0 * x) / 100.0`.",
    r"\A.* (float32|bool) in an array of (u?int\d+)": r"Write `wp.\2(x)`, or change the array's type.",
    rf"{INT_AND_FLOAT}.*\n.*?{WHOLE_NUMBER}": (
        r"Warp never turns an int into a float. Write `\1.0` for `\1`, and `float(i)` for an int `i`."
    ),
    rf"{INT_AND_FLOAT}|\A`\w+` cannot take \(int32\)\n(?!.*zeros)": (
        "Warp never turns an int into a float. Write `float(i)` for an int `i`, and `1.0` for `1`."
    ),
    r"\Ait mixes (\w+) and (\w+)|\A.* (\w+) in an array of (\w+)": r"Convert the value, as in `wp.\1\4(x)`.",
    # Functions.
    r"\A`tid` is not an attribute": "Call it: `wp.tid()`.",
    r"\Atid\(\) may only": "Call `wp.tid()` in the kernel, and pass the index to the function.",
    r"\A`(\w+)` is not a function(?s:.*)\ndef .*\b\1: ": r"Index with brackets, `\1[i]`, or multiply with `*`.",
    r"\A`(random|np\.random|torch\.rand)\S*` is not": "Set `state = wp.rand_init(seed, i)` for `wp.randf(state)`.",
    r"\A`(np|numpy|torch|math)\.\S+` is not|\A`zeros` cannot": (
        "NumPy, torch and math do not run in a kernel. Use Warp's functions, or make a tensor outside and pass it in."
    ),
    r"\A`wp\.\w+` is not": "Warp's documentation lists its functions under Built-Ins.",
    r"\A`\w+` is not a function": "Check its spelling. A function of your own needs `@wp.func` above it.",
    r"\A`[xyzw]` is not an attribute": "A `wp.vec3` has `.x`, `.y` and `.z`. Take it from its array first: `a[i].x`.",
    r"\A`(\w+)` is not an attribute.*\n.*\.\1\(": "Values have no methods. Use Warp's functions, as in `wp.sqrt(x)`.",
    r"\A.* is not an attribute": "Check its spelling.",
    r"\Athe function needs a variable": "Write `value = values[i]` first, and pass `value`.",
    r"\Aa function is used as a value": "Call it, with its arguments in parentheses.",
    r"\A.*that returns nothing": "End that function with `return` and its result.",
    r"\A.*several results": "Take them apart first, as in `x, y = f(v)`.",
    r"\Aa function calls itself": "Kernels cannot recurse. Write a loop.",
    r"\A.*return type annotated": "Make the two agree, or leave out the `->` and its type.",
    r"\A.*cannot return values": "Write the result into an array, as in `out[i] = x`, and leave out any `-> type`.",
    # The rest of Python.
    r"\A.*f-strings|\A`print` cannot": r'Write `print(i)` for one value, or `wp.printf("%d %f\\n", i, x)`.',
    r"\A.*comprehensions": "Write a `for` loop over `range(...)`.",
    r"\A.*Python's `(List|Dict|Set)`": "Use a vector such as `wp.vec3(x, y, z)`, a `range`, or an array argument.",
    r"\A.*Python's `(Lambda|FunctionDef)`": "Define the function outside the kernel, with `@wp.func` above it.",
    r"\A.*Python's `Import": "Import it outside the kernel.",
    r"\A.*Python's `(Raise|Try)`": "Test with `if`, and write a flag into an array, for Python to look at afterward.",
    r"\A.*do not have `in`": "Compare one by one, as in `i == 1 or i == 2`.",
    r"\ANone type": "Kernels have no `None`. Let a number stand for it, such as `-1`.",
}


def in_plain_words(message: str) -> str:
    for pattern, replacement in REWORDINGS.items():
        message = re.sub(pattern, replacement, message)
    return message

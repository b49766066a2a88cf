"""What VTK lets pass in a VTU or VTP file: an end that is missing, and a field that is not what it declares."""

import base64
import io
import math
import re
from collections import Counter
from xml.etree import ElementTree

import numpy as np

from gpulab.workbook.data.files import decode

RAW_DATA = re.compile(rb"<AppendedData\s+encoding\s*=\s*[\"']raw[\"']\s*>\s*_")
KINDS_OF_ROWS = {"PointData": ["Points"], "CellData": ["Cells", "Verts", "Lines", "Strips", "Polys"]}


def plain_xml(content: bytes, kind: str) -> bytes:
    """A whole file of that kind, with its text in UTF-8. Raw appended data is left as it is."""
    raw = RAW_DATA.search(content)
    text = decode(content[: raw.end()] if raw else content).strip()
    text = re.sub(r"\A<\?xml.*?\?>", "", text)  # the encoding that it names no longer holds
    found = re.search(r"<VTKFile\b[^>]*?\stype\s*=\s*[\"'](\w+)", text)
    if not found:
        raise ValueError("it has no <VTKFile> tag")
    if found[1] != kind:
        raise ValueError(f"it holds VTK's {found[1]}, and its extension promises {kind}")
    content = text.encode() + content[raw.end() :] if raw else text.encode()
    if not re.search(rb"</VTKFile\s*>", content):
        raise ValueError("it is cut short: it does not end in </VTKFile>")
    if negative := re.search(r"(NumberOf\w+)\s*=\s*[\"']\s*-", text):  # VTK would crash
        raise ValueError(f"its {negative[1]} is negative")
    return content


def leading_counts(root: ElementTree.Element, encoded: bytes | memoryview, is_raw: bool = False) -> np.ndarray:
    """A binary array starts with its size. A compressed one has equal blocks and a shorter last one: it starts with
    their number, those two sizes, and each block's size as stored."""
    word = np.dtype(root.get("header_type", "UInt32").lower())
    word = word.newbyteorder(">" if root.get("byte_order") == "BigEndian" else "<")

    def first(count: int) -> np.ndarray:
        try:
            start = encoded if is_raw else base64.b64decode(encoded[: 4 * math.ceil(count * word.itemsize / 3)])
            return np.frombuffer(start, word, count)
        except ValueError:
            raise ValueError("an array's data is damaged or cut short") from None

    return first(3 + int(first(1)[0])) if root.get("compressor") else first(1)


def text_in(array: ElementTree.Element) -> str:
    return "".join([array.text or "", *(key.tail or "" for key in array)])


def are_numbers(words: list[str]) -> bool:
    """VTK would read Fortran's 1.0-100 as two numbers, and so shift all that follow."""
    try:
        np.array(words, float)
    except ValueError:
        return False
    return True


def unlike_fields(pieces: list[list[ElementTree.Element]]) -> dict[str, str]:
    """VTK pairs the pieces' fields by their order, and fills a missing one with whatever is in memory."""
    layouts = [
        {array.get("Name", ""): (array.get("type"), array.get("NumberOfComponents", "1")) for array in arrays}
        for arrays in pieces
    ]
    counts = Counter(name for layout in layouts for name in layout)
    faults = {name: "is missing from some pieces" for name, count in counts.items() if count < len(pieces)}
    shared = [[(name, kind) for name, kind in layout.items() if name not in faults] for layout in layouts]
    for alike in zip(*shared, strict=True):
        if len(set(alike)) > 1:
            faults |= {name: "has another type or place in some pieces" for name, _ in alike}
    return faults


def misfit_fields(content: bytes) -> dict[str, str]:
    """What is wrong with each field that VTK would misread. It keeps the start of one that is too long."""
    appended = re.search(rb"<AppendedData[^>]*>\s*_?", content)
    head = content[: appended.start()] + b"</VTKFile>" if appended else content
    root = ElementTree.parse(io.BytesIO(head)).getroot()  # `fromstring` stops at 2 GB
    counts = {}
    if appended:
        data, is_raw = memoryview(content)[appended.end() : content.rfind(b"</AppendedData")], b"raw" in appended[0]
        for array in root.iterfind(".//Piece//DataArray[@format='appended']"):
            rest = data[int(array.get("offset", 0)) :]
            counts[array] = own = leading_counts(root, rest, is_raw)
            stored = own.nbytes + sum(own.tolist()[3 if root.get("compressor") else 0 :])
            if len(rest) < stored * (1 if is_raw else 4 / 3):  # VTK would read on into the end tags, and may crash
                raise ValueError("its appended data is cut short")

    def fault_of(array: ElementTree.Element, declared: int) -> str:
        if not declared or not re.fullmatch(r"(U?Int|Float)\d+", array.get("type", "")):
            return ""
        text = text_in(array)
        if array.get("format", "ascii") == "ascii":
            if "-inf" in text.lower() or "infinity" in text.lower():
                return "has -inf or Infinity as text, which VTK misreads: save the file in binary"
            if not are_numbers(words := text.split()):
                return "has something other than numbers"
            found = len(words)
        else:
            own = counts[array] if array in counts else leading_counts(root, "".join(text.split()).encode())
            size = int(own[0])
            if root.get("compressor"):
                blocks, block, last = own[:3].tolist()
                size = blocks * block - (block - last if last else 0)
            found = size // np.dtype(array.get("type", "").lower()).itemsize
        return f"has {found:,} values, and its header declares {declared:,}" if found != declared else ""

    for array in root.iterfind(".//Points/DataArray[@format='ascii']"):
        if not are_numbers(text_in(array).split()):
            raise ValueError("its points have something other than numbers")

    faults = {}
    for section, kinds in KINDS_OF_ROWS.items():
        pieces = []
        for piece in root.iter("Piece"):
            if rows := sum(int(piece.get(f"NumberOf{kind}", 0)) for kind in kinds):
                pieces.append(piece.findall(f"{section}/DataArray"))
                for array in pieces[-1]:
                    if fault := fault_of(array, rows * int(array.get("NumberOfComponents") or 1)):
                        faults[array.get("Name", "")] = fault
        faults |= unlike_fields(pieces)
    return faults

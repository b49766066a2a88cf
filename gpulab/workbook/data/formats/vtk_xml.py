"""What VTK lets pass in a VTU or VTP file: an end that is missing, and a field that is not what it declares."""

import base64
import io
import math
import re
from xml.etree import ElementTree

import numpy as np

from gpulab.workbook.data.files import decode

RAW_DATA = re.compile(rb"<AppendedData\s+encoding\s*=\s*[\"']raw[\"']\s*>\s*_")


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
    return content


def stored_bytes(root: ElementTree.Element, encoded: bytes | memoryview, is_raw: bool) -> int:
    """A binary array's size, from the counts at its start. Compressed, it has equal blocks and a shorter last one."""
    word = np.dtype(root.get("header_type", "UInt32").lower())
    word = word.newbyteorder(">" if root.get("byte_order") == "BigEndian" else "<")
    count = 3 if root.get("compressor") else 1
    stretch = 1 if is_raw else 4 / 3

    def check_room(size: int) -> None:
        """VTK would read on into the end tags, and may crash on what it finds there."""
        if len(encoded) < stretch * (count * word.itemsize + size):
            raise ValueError("an array's data is cut short")

    check_room(0)
    start = encoded if is_raw else base64.b64decode(encoded[: 4 * math.ceil(count * word.itemsize / 3)])
    if count == 1:
        check_room(size := int(np.frombuffer(start, word, count)[0]))
        return size
    blocks, size, last = np.frombuffer(start, word, count).tolist()
    return blocks * size - (size - last if last else 0)


def misfit_fields(content: bytes) -> dict[str, str]:
    """What is wrong with each field that VTK would misread. It keeps the start of one that is too long."""
    appended = re.search(rb"<AppendedData[^>]*>\s*_?", content)
    head = content[: appended.start()] + b"</VTKFile>" if appended else content
    root = ElementTree.parse(io.BytesIO(head)).getroot()  # `fromstring` stops at 2 GB
    sizes = {}
    if appended:
        data = memoryview(content)[appended.end() : content.rfind(b"</AppendedData")]
        for array in root.iterfind(".//Piece//DataArray[@format='appended']"):
            sizes[array] = stored_bytes(root, data[int(array.get("offset", 0)) :], is_raw=b"raw" in appended[0])

    def fault_of(array: ElementTree.Element, declared: int) -> str:
        text = "".join([array.text or "", *(key.tail or "" for key in array)])
        if array.get("format", "ascii") == "ascii":
            if "-inf" in text.lower() or "infinity" in text.lower():
                return "has -inf or Infinity as text, which VTK misreads: save the file in binary"
            found = len(text.split())
        else:
            size = sizes[array] if array in sizes else stored_bytes(root, "".join(text.split()).encode(), is_raw=False)
            found = size // np.dtype(array.get("type", "").lower()).itemsize
        return f"has {found:,} values, and its header declares {declared:,}" if found != declared else ""

    faults = {}
    for piece in root.iter("Piece"):
        points = int(piece.get("NumberOfPoints", 0))
        cells = sum(int(piece.get(f"NumberOf{kind}", 0)) for kind in ("Cells", "Verts", "Lines", "Strips", "Polys"))
        for section, rows in (("PointData", points), ("CellData", cells)):
            for array in piece.iterfind(f"{section}/DataArray"):
                declared = rows * int(array.get("NumberOfComponents") or 1)
                is_numeric = re.fullmatch(r"(U?Int|Float)\d+", array.get("type", ""))
                if declared and is_numeric and (fault := fault_of(array, declared)):
                    faults[array.get("Name", "")] = fault
    return faults

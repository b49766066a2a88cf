"""What VTK's XML formats share, before a library reads them."""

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
    if content.rfind(b"</VTKFile") < 0:
        raise ValueError("it is cut short: it does not end in </VTKFile>")
    return content


def piece_counts(content: bytes, attribute: str) -> list[int]:
    """Each piece's `NumberOfPoints` or `NumberOfCells`."""
    tags = re.findall(rb"(?s)<!--.*?-->|(<Piece\s[^>]*>)", content.partition(b"<AppendedData")[0])
    pattern = attribute.encode() + rb"\s*=\s*[\"']\s*(\d+)"
    return [int(count) for tag in tags for count in re.findall(pattern, tag)]


def stored_bytes(root: ElementTree.Element, encoded: bytes, is_raw: bool) -> int:
    """A binary array's size, from the counts at its start. Compressed, it has equal blocks and a shorter last one."""
    word = np.dtype(root.get("header_type", "UInt32").lower())
    word = word.newbyteorder(">" if root.get("byte_order") == "BigEndian" else "<")
    is_compressed = bool(root.get("compressor"))
    count = 3 if is_compressed else 1
    start = encoded if is_raw else base64.b64decode(encoded[: 4 * math.ceil(count * word.itemsize / 3)])
    if not is_compressed:
        return int(np.frombuffer(start, word, count)[0])
    blocks, size, last = np.frombuffer(start, word, count).tolist()
    return blocks * size - (size - last if last else 0)


def misfit_fields(content: bytes) -> dict[str, str]:
    """What is wrong with each field whose length is not the declared one. Both libraries cut or skip those."""
    appended = re.search(rb"<AppendedData[^>]*>\s*_?", content)
    head = content[: appended.start()] + b"</VTKFile>" if appended else content
    root = ElementTree.parse(io.BytesIO(head)).getroot()  # `fromstring` stops at 2 GB

    def count_values(array: ElementTree.Element) -> int:
        text = "".join([array.text or "", *(key.tail or "" for key in array)])
        if array.get("format", "ascii") == "ascii":
            return len(text.split())
        if appended and array.get("format") == "appended":
            start = appended.end() + int(array.get("offset", 0))
            size = stored_bytes(root, content[start : start + 32], is_raw=b"raw" in appended[0])
        else:
            size = stored_bytes(root, "".join(text.lstrip()[:64].split()).encode(), is_raw=False)
        return size // np.dtype(array.get("type", "").lower()).itemsize

    faults = {}
    for piece in root.iter("Piece"):
        points = int(piece.get("NumberOfPoints", 0))
        cells = sum(int(piece.get(f"NumberOf{kind}", 0)) for kind in ("Cells", "Verts", "Lines", "Strips", "Polys"))
        for section, rows in (("PointData", points), ("CellData", cells)):
            for array in piece.iterfind(f"{section}/DataArray"):
                declared = rows * int(array.get("NumberOfComponents") or 1)
                if not declared or not re.fullmatch(r"(U?Int|Float)\d+", array.get("type", "")):
                    continue
                if (found := count_values(array)) != declared:
                    faults[array.get("Name", "")] = f"has {found:,} values, and its header declares {declared:,}"
    return faults

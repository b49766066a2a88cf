"""What VTK's XML formats share, before a library reads them."""

import re
from xml.etree import ElementTree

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


def misfit_fields(content: bytes) -> dict[str, str]:
    """What is wrong with each field in text whose length is not the declared one. Both libraries cut or skip those."""
    head, appended, _ = content.partition(b"<AppendedData")
    if b"ascii" not in head:
        return {}
    faults = {}
    for piece in ElementTree.fromstring(head + b"</VTKFile>" if appended else head).iter("Piece"):
        points = int(piece.get("NumberOfPoints", 0))
        cells = sum(int(piece.get(f"NumberOf{kind}", 0)) for kind in ("Cells", "Verts", "Lines", "Strips", "Polys"))
        for section, rows in (("PointData", points), ("CellData", cells)):
            for array in piece.iterfind(f"{section}/DataArray[@format='ascii']"):
                found = len((array.text or "").split())
                declared = rows * int(array.get("NumberOfComponents") or 1)
                if found != declared and array.get("type") != "String":
                    faults[array.get("Name", "")] = f"has {found:,} values, and its header declares {declared:,}"
    return faults

"""The ways in which people really save a text file."""

import gzip

SAVED_AS = {
    "clean": lambda text: text,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "byte-order mark": lambda text: b"\xef\xbb\xbf" + text,
    "UTF-16": lambda text: text.decode().encode("utf-16"),
    "blank lines": lambda text: b"\n" + text + b"\n \n\n",
    "gzipped": gzip.compress,
}


def awkward_copy(tmp_path, suffix, content, how):
    path = tmp_path / f"Mödel one{suffix.upper()}{'.GZ' * (how == 'gzipped')}"
    path.write_bytes(SAVED_AS[how](content))
    return path

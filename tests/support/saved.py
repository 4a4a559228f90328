"""`.snell` files taken apart and put together from docs/format.md alone, as an editor would."""

import hashlib
import json
import re

PIECE = 16 << 20


def entries(path):
    """Each entry's dtype, shape and bytes, without the checksum."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    return {
        name: (x["dtype"], x["shape"], data[start:][slice(*x["data_offsets"])])
        for name, x in header.items()
        if name not in ("__metadata__", "checksum")
    }


def version_of(path):
    return int(re.search(rb'"format":"(\d+)"', path.read_bytes())[1])


def write(path, parts, version=2):
    header, end = {"__metadata__": {"kind": "snell program", "format": str(version)}}, 0
    for name, (dtype, shape, data) in (parts | {"checksum": of_bytes(bytes(32))}).items():
        offsets = [end, end := end + len(data)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    whole = len(text).to_bytes(8, "little") + text + b"".join(x[2] for x in parts.values())
    pieces = (hashlib.sha256(whole[n : n + PIECE]).digest() for n in range(0, len(whole), PIECE))
    path.write_bytes(whole + hashlib.sha256(b"".join(pieces)).digest())
    return path


def of_bytes(data):
    return "U8", [len(data)], data


def description(path):
    return json.loads(entries(path)["program"][2])


def redescribe(path, whole):
    parts = entries(path) | {"program": of_bytes(json.dumps(whole).encode())}
    return write(path, parts, version_of(path))

"""From the output of `cargo metadata` to the licences of the libraries in a release."""

from __future__ import annotations

import json
import sys
from pathlib import Path


def main() -> None:
    holders: dict[str, list[str]] = {}
    for package in json.load(sys.stdin)["packages"]:
        if package["source"] is None:
            continue
        files = sorted(path for path in Path(package["manifest_path"]).parent.rglob("*") if path.is_file())
        notices = [path for path in files if path.name.upper().startswith(("LICEN", "COPYING", "NOTICE"))]
        for text in [path.read_text("utf-8", "replace") for path in notices] or [f"Under {package['license']}."]:
            holders.setdefault(text.strip(), []).append(f"{package['name']} {package['version']}")
    for text, names in holders.items():
        sys.stdout.buffer.write(f"==== {', '.join(names)}\n\n{text}\n\n".encode())


if __name__ == "__main__":
    main()

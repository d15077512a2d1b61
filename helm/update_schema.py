"""Writes the part of the chart's values.schema.json that describes `settings`, from the binary's own settings.

Usage: python helm/update_schema.py BATON_BINARY [--check]
With --check it changes nothing, and fails if the file is out of date.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

SCHEMA = Path(__file__).resolve().parent / "baton/values.schema.json"
LINE_WIDTH = 120


def without_descriptions(schema: Any) -> Any:
    """Leaves the help texts out, so that rewording a flag's help does not change the chart."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: without_descriptions(value)
        for key, value in schema.items()
        if not (key == "description" and isinstance(value, str))
    }


def format_json(value: Any, indent: str = "", prefix: str = "") -> str:
    """Writes an object on one line where it fits, and otherwise gives each key a line."""
    line = indent + prefix + json.dumps(value)
    if len(line) < LINE_WIDTH or not isinstance(value, dict):
        return line
    members = (format_json(member, indent + "  ", f"{json.dumps(key)}: ") for key, member in value.items())
    return f"{indent}{prefix}{{\n" + ",\n".join(members) + f"\n{indent}}}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()

    settings = json.loads(subprocess.check_output([arguments.binary, "settings-schema"]))
    current = SCHEMA.read_text()
    schema = json.loads(current)
    every_key = sorted({*settings["router"]["properties"], *settings["worker"]["properties"]})
    for command in ("router", "worker"):
        own = without_descriptions(settings[command])
        # Each command ignores the other's keys, so that one map of settings can serve both.
        ignored = [key for key in every_key if key not in own["properties"]]
        own["patternProperties"] = {f"^({'|'.join(ignored)})$": True}
        schema["definitions"][f"{command}Settings"] = own
    updated = format_json(schema) + "\n"

    if not arguments.check:
        SCHEMA.write_text(updated)
    elif updated != current:
        sys.exit(f"{SCHEMA.name} is out of date; run: python helm/update_schema.py {arguments.binary}")


if __name__ == "__main__":
    main()

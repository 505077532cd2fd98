"""Prints src/onnx/attribute_table.inc, from the schemas of the `onnx` package."""

import itertools

import onnx.defs
from onnx.defs import OpSchema


def describe(name: str, schemas: list[OpSchema]) -> str:
    """`schemas` are the operator's versions, oldest first."""
    lasts = [str(schema.since_version - 1) for schema in schemas[1:]] + ["NOW"]
    spans: list[list[str]] = []
    still_open: dict[tuple[str, str], list[str]] = {}
    for schema, last in zip(schemas, lasts, strict=True):
        present = {}
        for attribute in sorted(schema.attributes.values(), key=lambda attribute: attribute.name):
            key = (attribute.name, str(attribute.type).removeprefix("AttrType."))
            if key not in still_open:
                still_open[key] = [*key, str(schema.since_version), last]
                spans.append(still_open[key])
            present[key] = still_open[key]
            present[key][-1] = last
        still_open = present
    attributes = "".join(f" HAS({', '.join(span)})" for span in spans)
    return f"OPERATOR({name}, {schemas[0].since_version},{attributes})"


def main() -> None:
    print("/* Written by tools/attribute_table.py. Each standard operator and its first opset; then each of its")
    print(" * attributes, with its type and the first and last opsets that have it. */")
    standard = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]
    standard.sort(key=lambda schema: (schema.name, schema.since_version))
    for name, schemas in itertools.groupby(standard, key=lambda schema: schema.name):
        print(describe(name, list(schemas)))


if __name__ == "__main__":
    main()

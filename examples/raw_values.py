"""Encodes raw values as a model's `encode` does, from its `encoding_rules` and with NumPy alone.

It is short so that it can be ported to a server in any language.
"""

import math
import re
import unicodedata
from bisect import bisect_right
from datetime import UTC, datetime
from typing import Any
from zlib import crc32

import numpy as np

Rule = dict[str, Any]


def text_of(cell: Any) -> str:
    """The text by which a value is known: 39, 39.0 and " 39" are "39". A missing one is ""."""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    text = "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip()
    if text in ("True", "true", "TRUE", "False", "false", "FALSE"):
        return str(int(text.lower() == "true"))
    return "" if text in ("nan", "<NA>") else re.sub(r"^(0|-?[1-9][0-9]*)\.0$", r"\1", text)


def number_of(cell: Any) -> float:
    """A time is its seconds since 1970, and text with no digit is a missing number."""
    if not re.search(r"\d", text := text_of(cell)):
        return math.nan
    if re.match(r"\d{4}-\d\d-\d\d", text):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return float(text)


def id_of(rule: Rule, cell: Any) -> int:
    text = text_of(cell)
    if rule["ids"] is not None:
        for spelling in (cell if isinstance(cell, str) else text, text):  # an exact match is first
            if spelling in rule["ids"]:
                return rule["ids"][spelling]
    elif re.fullmatch(r"0|-?[1-9][0-9]*", text) and -(2**63) <= int(text) < 2**63:
        return int(text)  # the field has no values, so this is the id
    elif text and rule["hashed"]:
        return 2**32 + crc32(text.encode())
    if "edges" in rule and not math.isnan(number := number_of(cell)):
        return rule["first_bucket"] + bisect_right(rule["edges"], number)
    if rule["unknown"] is None:
        raise ValueError(f"{cell!r} is unknown, and its field has no unknown row")
    return rule["unknown"]


def list_of(rule: Rule, cell: Any) -> list[int]:
    if not isinstance(cell, list):
        cell = [item for item in text_of(cell).split(rule["separator"]) if item.strip()]
    return [id_of(rule, item) for item in cell[-(rule["max_length"] or len(cell)) :]]


def column_of(rule: Rule, cells: list[Any]) -> Any:
    if rule["kind"] == "Categorical":
        return [id_of(rule, cell) for cell in cells]
    if rule["kind"] == "Numeric":
        return [number_of(cell) for cell in cells]  # the exported graph scales it, and takes NaN
    if rule["kind"] == "Dense":
        vectors = np.array([cell or [0] * rule["dim"] for cell in cells], float)
        return np.nan_to_num(vectors).clip(-(limit := rule["limit"] or math.inf), limit)
    lists = [list_of(rule, cell) for cell in cells]
    longest = max(2, *map(len, lists))
    return [ids + [rule["padding"]] * (longest - len(ids)) for ids in lists]


def encode(rules: dict[str, Rule], request: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    """An array for each field. A field that all items have in common is a list of one cell."""
    return {
        name: np.array(column_of(rule, request[name]), rule["dtype"])
        for name, rule in rules.items()
    }

"""Reading and writing YAML with the meaning that kubectl gives it.

kubectl's parser is a port of libyaml, which PyYAML uses too, so the two agree on syntax. They differ in which words
without quotes are numbers or booleans: for kubectl `n` is false and `1e-3` is a number, while `12:30` and dates are
text. The loader here has kubectl's rules in place of PyYAML's.
"""

import contextlib
import io
import json
import math
import re
from collections.abc import Iterable
from typing import IO, Any

import yaml

from virtualflow_cli.errors import UserError

MAX_VALUES = 100_000
"""A file may have this many values, with its aliases expanded."""
MAX_DEPTH = 64

_TAG = "tag:yaml.org,2002:"
_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_FALSE = "n|N|no|No|NO|false|False|FALSE|off|Off|OFF"
_PLAIN_WORDS = {
    "null": "~|null|Null|NULL|",
    "merge": "<<",
    "bool": f"{_TRUE}|{_FALSE}",
    "float": r"[-+.0-9][-+.\w]*",  # `_number` decides which of these are numbers.
}
_INTEGER = re.compile(r"[-+]?(0x[0-9a-f]+|0o[0-7]+|0b[01]+|(?P<octal>0[0-7]+)|0|[1-9][0-9]*)", re.IGNORECASE)
_DECIMAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def load_all(data: bytes) -> list[Any]:
    """Returns the documents in a YAML or JSON file. Raises `UserError` with the cause, and the line if there is one."""
    try:
        text = data.decode(json.detect_encoding(data))
        with contextlib.suppress(json.JSONDecodeError):
            # Not all JSON is YAML: a character may be escaped as a pair of surrogates, for one.
            return [json.loads(text, object_pairs_hook=_without_repeats)]
        _check_size(text)
        return list(yaml.load_all(_named(text), _Loader))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
    except yaml.YAMLError as error:
        raise UserError(str(error)) from None
    except (ValueError, KeyError) as error:
        raise UserError(f"a value cannot be read: {error}") from None


def dump_all(documents: Iterable[Any], file: IO[str]) -> None:
    """Writes the documents, with quotes around each text that kubectl or PyYAML would take for something else."""
    yaml.dump_all(documents, file, _Dumper, sort_keys=False)


def _named(text: str) -> IO[str]:
    """Returns the text as a stream. PyYAML's errors show a stream's name beside the line and the column."""
    stream = io.StringIO(text)
    stream.name = "the manifest"
    return stream


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise UserError(f"{key} is given twice. Remove one.")
        result[key] = value
    return result


def _check_size(text: str) -> None:
    """Counts values from the parser's events, before any alias is expanded. Raises `RecursionError` if too deep."""
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(_named(text), _Loader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # An alias to a collection from inside it would expand for ever.
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = size = 1 + len(event.value) // 100
            total += size
        if total > MAX_VALUES:
            raise UserError(f"with its aliases expanded it has more than {MAX_VALUES} values.")
        if len(opened) > MAX_DEPTH:
            raise RecursionError


def _number(text: str) -> int | float | str:
    """Returns the number that kubectl reads in a word without quotes, or else the word."""
    if re.fullmatch(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", text):
        return float(text.replace(".", ""))
    digits = re.sub(r"(?<=\d)_(?=\d)" if text.startswith(".") else "_", "", text)
    if len(digits) < 100 and (integer := _INTEGER.fullmatch(digits)):
        return int(digits, 8 if integer["octal"] else 0)
    if _DECIMAL.fullmatch(digits) and math.isfinite(value := float(digits)):
        return int(value) if value.is_integer() and abs(value) < 1e21 else value  # kubectl sends 2.0 as 2.
    return text


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    bool_values = {word.lower(): words is _TRUE for words in (_TRUE, _FALSE) for word in words.split("|")}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise UserError(f"line {key.start_mark.line + 1}: {key.value} is given twice. Remove one.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_ambiguous = re.fullmatch(_PLAIN_WORDS["bool"], data) or _number(data) != data
        return self.represent_scalar(f"{_TAG}str", data, "'" if is_ambiguous else None)


for _kind, _pattern in _PLAIN_WORDS.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_pattern})\Z"), None)
_Loader.add_constructor(f"{_TAG}float", lambda loader, node: _number(loader.construct_scalar(node)))
for _kind in ("merge", "timestamp"):
    _Loader.add_constructor(_TAG + _kind, _Loader.construct_yaml_str)
_Dumper.add_representer(str, _Dumper.represent_str)

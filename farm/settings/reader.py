"""Finds and reads the settings file, and words its mistakes."""

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from farm.errors import InputError
from farm.settings.schema import Settings

MAX_CHARACTERS = 1 << 20
_MISTAKES_SHOWN = 10
_EXPECTED = {"tuple_type": "a list", "model_type": "fields, like name: value"}


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that guesses no types.

    Leaves scalars as text for the schema: YAML would read serial 0123 as 83, and no as False.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"field {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Keeping one pair per field stops merges of merges from growing exponentially.
        super().flatten_mapping(node)
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())


def load_settings(path: Path | None = None) -> Settings:
    """Reads `path`, else FARM_CONFIG, else ./devices.yaml. With none, this machine is the farm."""
    if path is None and os.environ.get("FARM_CONFIG"):
        path = Path(os.environ["FARM_CONFIG"])
    if path is None:
        path = Path("devices.yaml")
        if not path.exists():
            return Settings()
    path = path.expanduser()
    document = _read_yaml(path)
    try:
        return Settings.model_validate(
            {} if document is None else document, context={"folder": path.absolute().parent}
        )
    except ValidationError as error:
        # pydantic also calls a list too short when its only entry was refused.
        found = [item for item in error.errors() if item["type"] != "too_short"] or error.errors()
        lines = [f"{path}: {_describe(item, document)}" for item in found[:_MISTAKES_SHOWN]]
        raise InputError("\n".join(lines)) from None


def _read_yaml(path: Path) -> Any:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise InputError(
                f"{path} is over the limit of 1 MB for settings. Is it the right file?"
            )
        return yaml.load(text, _TextLoader)
    except OSError as error:
        raise InputError(
            f"Can't read the settings {path}: {error.strerror}. Check --config and FARM_CONFIG."
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " YAML is indented with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        hint += " The file has no-break spaces; retype them." if "\xa0" in text else ""
        raise InputError(f"{path}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not YAML text: {str(error).splitlines()[0]}.") from None


def _describe(mistake: ErrorDetails, document: Any) -> str:
    location = list(mistake["loc"])
    parts = []
    if len(location) > 1 and location[0] in ("devices", "nightly"):
        section, index, *location = location
        entry = document[section][index] if isinstance(document[section], list) else None
        noun, label = ("device", "name") if section == "devices" else ("nightly job", "model")
        name = entry.get(label) if isinstance(entry, dict) else None
        parts.append(f"{noun} {name!r}" if isinstance(name, str) else f"{noun} {int(index) + 1}")
    field = ".".join(part for part in location if isinstance(part, str))
    if mistake["type"] == "missing":
        return ": ".join([*parts, f"field {field!r} is missing."])
    if field:
        parts.append(f"field {field!r}")
    return ": ".join([*parts, _problem(mistake)])


def _problem(mistake: ErrorDetails) -> str:
    if mistake["type"] == "value_error":
        text = str(mistake["ctx"]["error"])
        return text if text.endswith(("?", ".")) else text + "."
    if mistake["type"] == "too_short":
        return "is empty. Fill it in or remove it."
    given = mistake["input"]
    kinds: dict[type, str] = {list: "a list", dict: "a mapping", type(None): "nothing"}
    shown = kinds.get(type(given)) or repr(str(given)[:60])
    expected = mistake["msg"].removeprefix("Input should be ").partition(", unable")[0]
    return f"expected {_EXPECTED.get(mistake['type'], expected)}, but got {shown}."

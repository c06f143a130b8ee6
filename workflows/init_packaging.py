"""What a project's packaging files declare: its requirements and its test paths. Runs none of them."""

from __future__ import annotations

import ast
import configparser
import contextlib
import re
import sys
import warnings
from collections.abc import Iterator, Mapping

FILES = ("pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "tox.ini")
_TEST_EXTRA = "test(?:s|ing)?"
_WITH_SETUPTOOLS = {"setuptools", "distutils", "pkg_resources", "wheel"}
_STRING = r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
_Texts = Mapping[str, str]
"""Each of FILES, empty where it is absent."""


def name_of(requirement: str) -> str:
    match = re.match(r"[A-Za-z0-9][\w.-]*", requirement)
    return re.sub(r"[-_.]+", "-", match[0]).lower() if match else ""


def packages(texts: _Texts) -> tuple[str, ...]:
    """To build, import and test the project, less torch and Triton."""
    project, config = texts["pyproject.toml"], texts["setup.cfg"]
    found = [
        *_toml(project, "build-system", "requires"),
        *_toml(project, "project", "dependencies"),
        *_toml(project, "project.optional-dependencies", _TEST_EXTRA),
        *_toml(project, "dependency-groups", _TEST_EXTRA),
        *_ini(config, "options", "install_requires"),
        *_ini(config, "options.extras_require", _TEST_EXTRA),
        *_of_setup(texts["setup.py"]),
    ]
    own = re.search(r"""(?ms)^\[project\].*?^name\s*=\s*["']([\w.-]+)""", project)
    given = {"", "torch", "triton", "podgate", name_of(own[1]) if own else ""}
    return tuple(dict.fromkeys(each for each in found if name_of(each) not in given and each.isprintable()))


def builds_in_isolation(texts: _Texts) -> bool:
    """Not where setup.py imports what pip's empty environment lacks, or where pip would fetch a torch."""
    declared = {name_of(each) for each in _toml(texts["pyproject.toml"], "build-system", "requires")}
    imported = set()
    for node in _nodes(texts["setup.py"]):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            imported.add(node.module.partition(".")[0])
    foreign = imported - sys.stdlib_module_names - _WITH_SETUPTOOLS
    return "torch" not in declared and set(map(name_of, foreign)) <= declared


def test_paths(texts: _Texts) -> list[str]:
    """pytest's `testpaths`, from the first file that pytest would take them from."""
    return (
        " ".join(_ini(texts["pytest.ini"], "pytest", "testpaths")).split()
        or _toml(texts["pyproject.toml"], r"tool.pytest(?:.ini_options)?", "testpaths")
        or " ".join(_ini(texts["tox.ini"], "pytest", "testpaths")).split()
        or " ".join(_ini(texts["setup.cfg"], "tool:pytest", "testpaths")).split()
    )


def _toml(text: str, table: str, key: str) -> list[str]:
    """Python 3.10 has no TOML reader, and these are plain lists of strings."""
    body = re.search(rf"(?ms)^\[{table}\](.*?)(?=^\[|\Z)", text)
    item = rf"{_STRING}|#.*|\{{[^}}]*\}}"
    items = body and re.search(rf"(?m)^{key}\s*=\s*\[((?:{item}|[\s,])*)", body[1])
    tokens = re.findall(item, items[1]) if items else []
    return [token[1:-1].replace('\\"', '"') for token in tokens if token[0] not in "#{"]


def _ini(text: str, section: str, key: str) -> list[str]:
    parser = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes="#")
    try:
        parser.read_string(text)
        values = [value for name, value in parser.items(section) if re.fullmatch(key, name)]
    except configparser.Error:
        return []
    return [line for value in values for line in value.splitlines() if line and not line.startswith("file:")]


def _nodes(text: str) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(ast.walk(ast.parse(text)))
    return []


def _of_setup(text: str) -> Iterator[str]:
    """The lists that are written out, in the call or in a variable that it names."""
    nodes = _nodes(text)
    variables = {
        node.targets[0].id: node.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }

    def resolved(node: ast.expr) -> ast.expr:
        return variables.get(node.id, node) if isinstance(node, ast.Name) else node

    for keyword in (node for node in nodes if isinstance(node, ast.keyword)):
        value = resolved(keyword.value)
        lists = [value] if keyword.arg in ("setup_requires", "install_requires", "tests_require") else []
        if keyword.arg == "extras_require" and isinstance(value, ast.Dict):
            lists = [
                resolved(extra)
                for key, extra in zip(value.keys, value.values, strict=True)
                if isinstance(key, ast.Constant) and re.fullmatch(_TEST_EXTRA, str(key.value))
            ]
        for item in (item for each in lists if isinstance(each, ast.List | ast.Tuple) for item in each.elts):
            if isinstance(item, ast.Constant) and isinstance(item.value, str):
                yield item.value

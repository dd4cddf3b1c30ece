"""Real texts that need no download, all from Python's standard library, each kind in a fixed random order."""

import ast
import random
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def docstrings_and_functions() -> list[str]:
    """Short prose among code, so that what a text holds goes with its length. The lengths have a long tail."""
    return _shuffled(_library_texts()[ast.FunctionDef])


def classes() -> list[str]:
    """Whole classes. Many are longer than a small model's context, and so are cut to one length."""
    return _shuffled(_library_texts()[ast.ClassDef])


def paragraphs() -> list[str]:
    """The paragraphs of the language reference, which are short."""
    return _shuffled(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))


CORPORA = {"functions": docstrings_and_functions, "classes": classes, "paragraphs": paragraphs}


def _shuffled(texts: Iterable[str]) -> list[str]:
    distinct = [text for text in dict.fromkeys(texts) if text.strip()]
    random.Random(0).shuffle(distinct)
    return distinct


@cache
def _library_texts() -> dict[type[ast.stmt], list[str]]:
    root = Path(sysconfig.get_path("stdlib"))
    texts = {ast.FunctionDef: [], ast.ClassDef: []}
    for file in sorted(root.rglob("*.py")):
        if _NOT_THE_LIBRARY & set(file.relative_to(root).parts):
            continue
        source = file.read_text(encoding="utf-8")
        lines = source.split("\n")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                texts[ast.FunctionDef] += _docstring_and_code(node, lines)
            elif isinstance(node, ast.ClassDef):
                texts[ast.ClassDef].append("\n".join(lines[node.lineno - 1 : node.end_lineno]))
    return texts


def _docstring_and_code(function: ast.FunctionDef, lines: list[str]) -> tuple[str, str]:
    docstring, first = ast.get_docstring(function), function.body[0]
    head = lines[function.lineno - 1 : first.lineno - 1]
    body = lines[first.end_lineno if docstring else first.lineno - 1 : function.end_lineno]
    return docstring or "", "\n".join(head + body)

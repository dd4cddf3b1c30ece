"""Real, long-tailed text that needs no download."""

import ast
import random
import re
import sysconfig
import unicodedata
from collections import Counter
from pathlib import Path

import torch
from torch.utils.data import Dataset

VOCABULARY = 512
_TOKEN = re.compile(r"\w+|[^\w\s]")


def standard_library_texts(count: int) -> list[str]:
    """Up to `count` of the standard library's functions with their docstrings, the same on every rank."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    random.Random(0).shuffle(files)
    texts: list[str] = []
    for file in files:
        source = file.read_text(encoding="utf-8")
        lines = source.split("\n")
        functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
        texts += ["\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in functions]
        if len(texts) >= count:
            break
    return texts[:count]


def read_texts(path: Path, count: int) -> list[str]:
    """The first `count` lines of a UTF-8 file that are not blank."""
    with path.open(encoding="utf-8-sig") as file:
        texts = [line for _, line in zip(range(count), filter(str.strip, file), strict=False)]
    if not texts:
        raise ValueError("it holds no text")
    return texts


class TokenDataset(Dataset[dict[str, torch.Tensor]]):
    """Words and signs as ids, cut at `longest`. Id 0 starts a text, and 1 stands for any rare word."""

    def __init__(self, texts: list[str], longest: int = 1024) -> None:
        words = [_TOKEN.findall(unicodedata.normalize("NFC", text))[:longest] for text in texts]
        common = Counter(word for text in words for word in text).most_common(VOCABULARY - 2)
        ids = {word: index for index, (word, _) in enumerate(common, start=2)}
        self._rows = [torch.tensor([0, *(ids.get(word, 1) for word in text)]) for text in words]
        self.lengths = [len(text) for text in words]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"tokens": self._rows[index][:-1], "labels": self._rows[index][1:]}

"""The text and the small transformer that the demo, the examples and the benchmarks train."""

from rankwise.demo.model import LanguageModel, count_labels
from rankwise.demo.text import TokenDataset, read_texts, standard_library_texts

__all__ = ["LanguageModel", "TokenDataset", "count_labels", "read_texts", "standard_library_texts"]

"""Making and listing data sets of files."""

from pathlib import Path


def create(*empty, **texts):
    for name, text in (dict.fromkeys(empty, "") | texts).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")


def contents(dataset):
    """Each split's paths, with their classes."""
    return {
        name: [(path, dataset.classes[n]) for path, n in zip(s.images, s.labels, strict=True)]
        for name, s in dataset.splits.items()
    }

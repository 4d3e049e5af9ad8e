"""The packages that an inference-only install goes without. See docs/install.md."""

from collections.abc import Iterator
from contextlib import contextmanager

from qnet.errors import MissingPackageError

# From the name that is imported to the name that pip knows.
FOR_TRAINING = {
    "torch": "torch",
    "sklearn": "scikit-learn",
    "tensorboard": "tensorboard",
    "pydantic": "pydantic",
    "yaml": "pyyaml",
    "psutil": "psutil",
}
_FOR_TEXT = {"bs4": "beautifulsoup4"}  # for configs and tables of labels
FULL_INSTALL = f"For the full install, run: pip install {' '.join(FOR_TRAINING.values())}"


@contextmanager
def explaining_imports(subject: str) -> Iterator[None]:
    """Where the block needs one of those packages, say what `subject` lacks, and the remedy."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (FOR_TRAINING | _FOR_TEXT).get(str(error.name))
        if isinstance(error, MissingPackageError) or package is None:
            raise
        problem = f"{subject} needs {package}, which is not installed"
        remedy = FULL_INSTALL if error.name in FOR_TRAINING else f"Run: pip install {package}"
        raise MissingPackageError(f"{problem}. {remedy}", name=error.name) from error

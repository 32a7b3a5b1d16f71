"""A checkout as the package `verdax`.

Python imports from the checkout's root, so a clone needs no symbolic links. The links in this directory
serve editors and mypy, which do not evaluate `__path__`.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2])]

"""Loads, before a template's snapshot, what the first cells of most sandboxes would otherwise wait for.

The kernel runs this in a namespace of its own. Each library is optional.
"""

import importlib
import importlib.util
import sys
from typing import Any

from IPython import get_ipython


def load(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name.partition(".")[0]) else None


shell: Any = get_ipython()

load("numpy.random")

if pandas := load("pandas"):
    shell.display_formatter.format(pandas.DataFrame({"a": [1.0]}))

if pyplot := load("matplotlib.pyplot"):
    figure, axes = pyplot.subplots()
    axes.plot([0, 1])
    shell.display_formatter.format(figure)
    pyplot.close(figure)

try:
    int("not a number")
except ValueError:
    shell.InteractiveTB.structured_traceback(*sys.exc_info())

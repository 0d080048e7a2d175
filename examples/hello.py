"""Runs Python and a command in a new sandbox. First point the SDK at a node: eval "$(aenv env)"."""

from e2b_code_interpreter import Sandbox

with Sandbox.create() as sbx:
    print(sbx.run_code("import numpy as np; int(np.arange(10).sum())").text)
    print(sbx.commands.run("uname -r").stdout, end="")

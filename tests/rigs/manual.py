"""The manual's examples. A `bash` or `python` block is run by a test. An `sh` block installs something."""

import re

from tests.rigs.installed import CHECKOUT

# Words of the recipes that only tests/environments runs, since their programs are large.
WITH_REAL_PROGRAMS = [
    "gmx mdrun",
    "finetune.py",
    "embed.py",
    "snakemake --cores",
    "apptainer exec",
    "jupyter lab",
]
# The long.py of the recipe for the time limit. It needs two attempts.
LONG = """
import os, pathlib, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
state = pathlib.Path(sys.argv[1], "state")
if state.exists():
    state.write_text(state.read_text() + ", second half")
    state.with_name("done").touch()
else:
    print("working", flush=True)
    signal.sigwait([signal.SIGUSR1])
    state.write_text("first half")
"""


def examples(page):
    """Each as shell."""
    blocks = re.findall(r"^```(bash|python)\n(.*?)^```$", (CHECKOUT / page).read_text(), re.M | re.S)
    return [text if language == "bash" else f"python - <<'END'\n{text}END\n" for language, text in blocks]


def example(page, words):
    (found,) = (text for text in examples(page) if words in text)
    return found

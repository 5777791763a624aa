"""The manual's examples. A `bash` or `python` block is run by a test. An `sh` block installs something."""

import re

from tests.rigs.installed import CHECKOUT

# Words of the recipes that only tests/environments runs, since their programs are large.
WITH_REAL_PROGRAMS = ["gmx mdrun", "finetune.py", "embed.py", "snakemake --cores"]


def examples(page):
    """Each as shell."""
    blocks = re.findall(r"^```(bash|python)\n(.*?)^```$", (CHECKOUT / page).read_text(), re.M | re.S)
    return [text if language == "bash" else f"python - <<'END'\n{text}END\n" for language, text in blocks]


def example(page, words):
    (found,) = (text for text in examples(page) if words in text)
    return found

"""Code from the manual's pages, so that tests run what readers copy."""

import re
from pathlib import Path

REFERENCES = Path(__file__).resolve().parents[2] / "references"


def code_blocks(page, language):
    """The page's fenced blocks in one language, as (nearest heading above, code), in order."""
    text = (REFERENCES / page).read_text(encoding="utf-8")
    blocks, heading = [], None
    for found in re.finditer(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$|^#+ (?P<heading>[^\n]+)", text, re.M | re.S):
        if found["heading"]:
            heading = found["heading"]
        elif found["language"] == language:
            blocks.append((heading, found["code"]))
    return blocks

"""The pages of the manual, and the blocks of code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, *languages):
    """The language and the code of each such block of a page, in order."""
    found = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def console_lines(page):
    """The commands of a page's `console` blocks, each on one line."""
    code = "".join(code for _, code in blocks(page, "console")).replace("\\\n", " ")
    return re.findall(r"^\$ (.*?)(?: +# .*)?$", code, re.MULTILINE)

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def programs(page):
    """The Python examples of a page of the manual."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)

"""The examples in the README and in docs/."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


def needs_peers(block):
    """Flax and Orbax are installed with the peers, so tests/peers runs such examples."""
    return "nnx." in block or "orbax." in block


def run(blocks):
    """As one program, with JAX's default settings."""
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], check=True, cwd=ROOT)

import re
from pathlib import Path


def test_the_examples_in_the_manual_hold():
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/episodes.md").read_text(), re.S)
    assert examples
    exec("\n".join(examples), {})

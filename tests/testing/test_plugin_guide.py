import re
import runpy
from pathlib import Path

import pytest

from commands.support import train

pytestmark = pytest.mark.usefixtures("scratch")

DOCS = Path(__file__).parents[2] / "docs"


def test_the_plugin_guide_s_examples_make_a_file_that_conforms():
    Path("mine.py").write_text("\n\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "plugins.md").read_text(), re.S)))
    runpy.run_path("mine.py")["test_my_plugins"]()
    assert train("run", "plugins=[mine.py]", "callback=[halve_lr]").metrics["lr"] == 5e-4

import re
import runpy
from pathlib import Path

import snell

ROOT = Path(__file__).parents[1]


def test_the_architecture_page_shows_each_stages_real_output():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    stages = dict(runpy.run_path(ROOT / "examples" / "follow_a_matmul.py")["stages"]())
    assert re.search(r"```c\n(.*?)```", page, re.S)[1] in stages.pop("source")
    assert [title for title, text in stages.items() if f"```\n{text}\n```" not in page] == []


def test_the_api_page_runs_and_names_only_what_exists():
    page, names = (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1].replace("budget=10", "budget=0"), names)
    assert (names["y"] == 1 / 8).all()
    table = page.split("## Tensor")[1].split("`snell.nn`")[0]
    listed = {name for code in re.findall(r"`([\w ]+)`", table) for name in code.split()}
    assert listed - {*dir(snell.Tensor), *snell.__all__, "snell"} == set()

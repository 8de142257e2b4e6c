import re
from pathlib import Path

README_PATH = Path(__file__).parents[1] / "README.md"


def test_readme_example_detects_corticospinal_tract():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", README_PATH.read_text("utf-8"), re.DOTALL)[1], namespace)
    assert "Corticospinal" in namespace["test"]["p_corrected"].min("node").idxmin().item()
    assert (namespace["band"]["lower"] < namespace["band"]["upper"]).all()

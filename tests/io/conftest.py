import pytest


@pytest.fixture
def write_text(tmp_path):
    """A function that writes text, with its line ends unchanged, and returns the path."""

    def write_file(text, name="table.csv", encoding="utf-8"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return write_file

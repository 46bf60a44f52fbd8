import pytest

from sparselayers.recipe import Recipe


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load text or bytes as the file recipe.yaml."""
    monkeypatch.chdir(tmp_path)

    def load_content(content):
        raw = content.encode() if isinstance(content, str) else content
        (tmp_path / "recipe.yaml").write_bytes(raw)
        return Recipe.load("recipe.yaml")

    return load_content

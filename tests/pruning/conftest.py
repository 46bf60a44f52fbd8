import pytest
from cli import tiny


@pytest.fixture
def sentence_transformer(tmp_path, monkeypatch):
    """With mean pooling and a Dense module. Its vocabulary has 20 tokens."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    monkeypatch.chdir(tmp_path)
    tiny.text_classifier()
    parts = [modules.Transformer("dense"), modules.Pooling(16), modules.Dense(16, 6)]
    return SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu").eval()

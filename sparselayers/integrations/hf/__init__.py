"""Hugging Face transformers. `folder.py` alone can be imported without it."""

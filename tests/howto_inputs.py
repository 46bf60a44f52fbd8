"""Tiny versions of the models and files that the how-to pages name, in the current folder.

transformers looks for a folder before it asks the Hub, so the pages run unchanged and offline.
"""

import json
import random
from pathlib import Path

import numpy as np
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import sparselayers as sl

WORDS = [f"w{number}" for number in range(32)]


def counted_time(models, *_):
    """For `--speedup`, a BERT's weights stand for its time, so that no test depends on a clock."""
    return [sl.summary(model.encoder).parameters + 100 for model in models]


def save_with_tokenizer(model, folder):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w0", model_max_length=512
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def _llama(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(
        **sizes, num_hidden_layers=1, vocab_size=len(WORDS), tie_word_embeddings=True
    )
    save_with_tokenizer(hf.LlamaForCausalLM(config).bfloat16(), folder)


def _distilbert(folder):
    config = hf.DistilBertConfig(
        dim=32, hidden_dim=64, n_heads=2, n_layers=1, vocab_size=len(WORDS)
    )
    save_with_tokenizer(hf.DistilBertForMaskedLM(config), folder)


def _embedder(folder):
    from sentence_transformers import SentenceTransformer  # which takes seconds

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.BertConfig(**sizes, num_hidden_layers=2, vocab_size=len(WORDS))
    save_with_tokenizer(hf.BertModel(config), folder)
    SentenceTransformer(str(folder)).save(str(folder), create_model_card=False)


def _lines(file):
    chance = random.Random(0)
    file.write_text("\n".join(" ".join(chance.choices(WORDS[1:], k=6)) for _ in range(80)))


def _resnet(folder):
    config = hf.ResNetConfig(embedding_size=32, hidden_sizes=[64], depths=[1], num_labels=10)
    hf.ResNetForImageClassification(config).save_pretrained(folder)
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": 16}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def _photos(folder):
    folder.mkdir()
    images = np.random.default_rng(0).integers(256, size=(160, 20, 24, 3), dtype=np.uint8)
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(folder / f"{number}.JPEG")


def _text(file):
    file.write_text(" ".join(random.Random(0).choices(WORDS[1:], k=15_000)))


def _labelled_texts(file):
    chance = random.Random(file.name)
    halves = {"negative": WORDS[1:16], "positive": WORDS[16:]}
    lines = [
        f"{' '.join(chance.choices(halves[label], k=chance.randint(3, 9)))}\t{label}\n"
        for label in chance.choices(list(halves), k=112)
    ]
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(["sentence\tlabel\n", *lines]))


_WRITERS = {
    "HuggingFaceTB/SmolLM2-135M": _llama,
    "distilbert/distilbert-base-uncased": _distilbert,
    "microsoft/resnet-50": _resnet,
    "sentence-transformers/all-MiniLM-L6-v2": _embedder,
    "passages.txt": _lines,
    "photos": _photos,
    "text.txt": _text,
    "data/train.tsv": _labelled_texts,
    "data/dev.tsv": _labelled_texts,
}


def write_those_named_in(page_text):
    for name, write in _WRITERS.items():
        if name in page_text:
            write(Path(name))

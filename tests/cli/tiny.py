"""Tiny models with their data, written into the current folder."""

import random
import re
from pathlib import Path

import numpy as np
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{number}" for number in range(20)]
CLASSES = ["dark", "light"]
_LABELS = {"id2label": dict(enumerate(CLASSES)), "initializer_range": 0.3}


def recipes_without_data():
    """25.yaml, 50.yaml, 75.yaml and 90.yaml, which need no --calibration."""
    for percent in (25, 50, 75, 90):
        Path(f"{percent}.yaml").write_text(f"{{sparsity: {percent}%, method: magnitude}}")


def held_out(items):
    """The tenth of a table's distinct texts, or of a folder's images, that `prune` scores on."""
    return items[random.Random(0).sample(range(len(items)), len(items))[-(len(items) // 10) :]]


def fidelity_in(out):
    """The printed fidelity, and its number of samples."""
    value, samples = re.search(r"Fidelity.*: ([-\d.]+) .* on (\d+) samples", out).groups()
    return float(value), int(samples)


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


def save_with_tokenizer(model):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained("dense")
    model.save_pretrained("dense")
    return model.eval()


def language_model():
    """With data/train.txt and data/valid.txt."""
    Path("data").mkdir()
    for name, count in (("train", 150), ("valid", 37)):
        text = " ".join(WORDS[number * 7 % 20] for number in range(count))
        Path(f"data/{name}.txt").write_text(text)
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 16, "vocab_size": 20}
    config = hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    return save_with_tokenizer(hf.GPT2LMHeadModel(config))


def rows(count):
    """Texts whose words are all from the first half of the vocabulary, or all from the second."""
    chance = random.Random(count)
    labels = chance.choices((0, 1), k=count)
    halves = (WORDS[1:10], WORDS[10:])
    return [(" ".join(chance.choices(halves[n], k=chance.randint(2, 7))), n) for n in labels]


def text_classifier():
    """With data/train.csv and data/dev.csv."""
    Path("data").mkdir()
    for name, count in (("train", 40), ("dev", 21)):
        lines = [f"{text},{CLASSES[label]}\n" for text, label in rows(count)]
        Path(f"data/{name}.csv").write_text("".join(["text,label\n", *lines]))
    sizes = {"dim": 16, "hidden_dim": 32, "n_heads": 2, "n_layers": 2, "vocab_size": 20}
    config = hf.DistilBertConfig(**sizes, **_LABELS)
    return save_with_tokenizer(hf.DistilBertForSequenceClassification(config))


def image_classifier():
    """With data/train/CLASS/ and data/val/CLASS/."""
    chance = np.random.default_rng(0)
    for part, count in (("train", 7), ("val", 4)):
        for label, name in enumerate(CLASSES):
            (folder := Path("data", part, name)).mkdir(parents=True)
            for number in range(count):
                pixels = chance.integers(128, size=(16, 16, 3), dtype=np.uint8) + 127 * label
                Image.fromarray(pixels).save(folder / f"{number}.png")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "patch_size": 8}
    config = hf.ViTConfig(**sizes, **_LABELS, image_size=16, num_hidden_layers=2)
    (model := hf.ViTForImageClassification(config)).save_pretrained("dense")
    Path("dense/preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 16}'
    )
    return model.eval()


def pixels_of(paths):
    """What the image classifier's processor makes of these files."""
    images = np.stack([np.asarray(Image.open(path)) for path in paths])
    return (images.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)

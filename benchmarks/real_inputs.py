"""Photographs, speech and sentences, each cut into as many different inputs as are asked for."""

import re
import wave
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

_SPEECH = Path("/usr/share/pocketsphinx/test/data")  # from Debian's pocketsphinx-testdata
_MEAN, _SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_PHOTOGRAPHS = {
    "skimage.data": "astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg",
    "sklearn.datasets.images": "china.jpg flower.jpg",
    "matplotlib": "mpl-data/sample_data/grace_hopper.jpg",
}


def photographs(rng, count, side=224):
    from PIL import Image

    paths = [files(home) / name for home, names in _PHOTOGRAPHS.items() for name in names.split()]
    whole = [Image.open(path).convert("RGB") for path in paths]
    for number in range(count):
        image = (
            whole[number % len(whole)] if count > len(whole) else whole[rng.integers(len(whole))]
        )
        size = int(min(image.size) * rng.uniform(0.4, 1))
        x, y = (rng.integers(n - size + 1) for n in image.size)
        pixels = np.asarray(image.resize((side, side), box=(x, y, x + size, y + size)), "f") / 255
        yield [((pixels - _MEAN) / _SPREAD).transpose(2, 0, 1)[None].copy()]


def speech(rng, count):
    from transformers import WhisperFeatureExtractor

    clips = []
    for path in sorted(_SPEECH.glob("**/*.wav")):
        with wave.open(str(path)) as clip:
            clips.append(np.frombuffer(clip.readframes(clip.getnframes()), "i2") / 32768)
    for _ in range(count):
        sound = np.concatenate([clips[i] for i in rng.permutation(len(clips))[:6]])
        sound = sound[rng.integers(16000) :] * rng.uniform(0.3, 1)
        features = WhisperFeatureExtractor()(sound, sampling_rate=16000, return_tensors="np")
        yield [features.input_features]


def sentences(rng, count, length=128):
    """Of Python's own manual."""
    from transformers import AutoTokenizer

    tokenise = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    lines = re.split(r"(?<=\.)\s+", " ".join(topics.values()))
    for start in rng.permutation(len(lines) - 20)[:count]:
        text = " ".join(lines[start : start + 20])
        tokens = tokenise(text, max_length=length, truncation=True, padding="max_length")
        yield [np.array([tokens[n]]) for n in ("input_ids", "attention_mask", "token_type_ids")]

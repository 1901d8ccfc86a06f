"""Embed sentences with sentence-transformers, in a fraction of the memory."""

import argparse
import string
import tempfile
from pydoc_data.topics import topics

import transformers
from sentence_transformers import SentenceTransformer

import lastuse


def tiny_model():
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    with tempfile.TemporaryDirectory() as folder:
        transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(folder)
        transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(
            folder
        )
        return SentenceTransformer(folder, local_files_only=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--tiny", action="store_true", help="a small model with random weights: no download")
options = parser.parse_args()

model = tiny_model() if options.tiny else SentenceTransformer(options.model)
texts = topics["specialnames"].split("\n\n")[:64]  # paragraphs of Python's reference manual
expected = model.encode(texts)

fast = lastuse.apply(model, dynamic=True)  # the one line
embeddings = model.encode(texts)

print(f"{len(texts)} embeddings; largest difference from eager: {abs(embeddings - expected).max():.1e}")
plan = fast.plan
print(
    f"A batch takes at most {plan.peak_bytes / 2**20:.1f} MiB; eager, about {plan.eager_bytes / 2**20:.1f}."
)

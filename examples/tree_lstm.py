"""A TreeLSTM, as recursive PyTorch and as the program in tree_lstm.lu, on the same weights.

Run it with `python examples/tree_lstm.py`.
"""

import random
from pathlib import Path

import torch
from torch import nn

import lastuse

VOCABULARY = 1000


class TreeLSTM(nn.Module):
    def __init__(self, embedding_size=300, hidden_size=150):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, embedding_size)
        self.word = nn.Linear(embedding_size, 3 * hidden_size)
        self.phrase = nn.Linear(2 * hidden_size, 5 * hidden_size)

    def forward(self, tree):
        return self.encode(tree)[0]

    def encode(self, tree):
        if "Word" in tree:
            word = self.embedding.weight.narrow(0, tree["Word"][0], 1)
            input_, output, update = self.word(word).chunk(3, 1)
            cell = input_.sigmoid() * update.tanh()
            return output.sigmoid() * cell.tanh(), cell
        left, right = tree["Phrase"]
        left_hidden, left_cell = self.encode(left)
        right_hidden, right_cell = self.encode(right)
        gates = self.phrase(torch.cat([left_hidden, right_hidden], 1))
        input_, keep_left, keep_right, output, update = gates.chunk(5, 1)
        cell = input_.sigmoid() * update.tanh()
        cell = cell + keep_left.sigmoid() * left_cell
        cell = cell + keep_right.sigmoid() * right_cell
        return output.sigmoid() * cell.tanh(), cell


def random_tree(words, chance):
    if words == 1:
        return {"Word": [chance.randrange(VOCABULARY)]}
    left = chance.randrange(1, words)
    return {"Phrase": [random_tree(left, chance), random_tree(words - left, chance)]}


def compile_tree_lstm(engine="auto"):
    """The result takes a tree and then the model's parameters, in their order."""
    path = Path(__file__).with_suffix(".lu")
    return lastuse.compile(lastuse.parse(path.read_text(), file=path.name), engine=engine)


if __name__ == "__main__":
    model, tree = TreeLSTM().requires_grad_(False), random_tree(40, random.Random(0))
    hidden = compile_tree_lstm()(tree, *model.parameters())
    print(f"hidden state {tuple(hidden.shape)}; equal to PyTorch's: {torch.equal(hidden, model(tree))}")

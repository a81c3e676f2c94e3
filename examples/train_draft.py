"""Trains a head with no data set, and uses it: python examples/train_draft.py [FOLDER [MINUTES [MODEL]]]"""

import sys

import jaxspec

defaults = ["head", "10", "HuggingFaceTB/SmolLM2-135M-Instruct"]
folder, minutes, model = sys.argv[1:] + defaults[len(sys.argv) - 1 :]

trained = jaxspec.train_head(model, folder, minutes=float(minutes), quantize="q8_0")
print(*trained.summary(), sep="\n")

engine = jaxspec.load(model, ["ngram", trained.path], quantize="q8_0")
result = engine.generate("Why is the sky blue?", max_tokens=128, seed=1)
print(f"{result.text}\n{result.stats.tokens_per_round:.2f} tokens a round")

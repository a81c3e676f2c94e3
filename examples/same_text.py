"""Answers one prompt with and without a drafter: the same text, sooner."""

import inspect
import sys
import textwrap

import jaxspec

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
prompt = f"Repeat this function, with `text` renamed to `source`:\n\n{inspect.getsource(textwrap.indent)}"

drafted = jaxspec.load(model, quantize="q8_0")
engines = {"without a drafter": drafted.with_draft("none"), "with lookup": drafted}
results = {name: engine.generate(prompt, max_tokens=160, seed=1) for name, engine in engines.items()}

print(results["with lookup"].text, end="\n\n")
for name, result in results.items():
    print(f"{name}: {result.stats.decode_tok_s:.0f} tokens a second, {result.stats.tokens_per_round:.2f} a round")
print("same text:", len({result.text for result in results.values()}) == 1)

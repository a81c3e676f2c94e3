"""Makes the GGUF files that the benchmarks run on: python -m benchmarks.files FOLDER"""

import argparse
import fnmatch
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.mixture_files import MIXTURES, write_mixture
from jaxspec.converting.conversion import convert
from jaxspec.converting.output import Tensor, write_gguf
from jaxspec.measuring.random_models import Shape, random_llama
from jaxspec.ops.matrix import Matrix

SMALL_FILE, TARGET_FILE = "SmolLM2-135M-Q8_0.gguf", "SmolLM2-1.7B-Q4_K_M.gguf"
SMOLLM3_FILE, GRANITE_FILE = "SmolLM3-3B-Q4_K_M.gguf", "granite-Q4_K_M.gguf"
LLAMA_3B = Shape(layers=28, width=3072, queries=24, kv=8, inner=8192, vocabulary=128256)

# Each model's name on the Hub, the float type that it is quantised from, and its files' types. The quickest are first.
MODELS = {
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", "F16", ("F16", "Q8_0", "Q4_K_M")),
    "SmolLM2-360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", "F16", ("F16", "Q8_0")),
    "3B": (None, "", ("Q4_0", "Q4_K_M", "Q8_0", "IQ2_S", "IQ3_S")),
    "SmolLM2-1.7B": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "F16", ("Q8_0", "Q4_K_M")),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "BF16", ("Q4_K_M",)),
    "SmolLM3-3B": ("HuggingFaceTB/SmolLM3-3B", "BF16", ("Q4_K_M",)),
}


def write_random(path: Path, shape: Shape, type: str) -> None:
    """As in Llama 3.2, the output layer is the embedding too."""
    checkpoint = random_llama(shape, type)
    stored = dict(checkpoint.tensors)
    stored["token_embd.weight"] = stored.pop("output.weight")
    tensors = [
        Tensor(name, each.shape, Matrix(each.type, each.rows, each.columns, each.read)) for name, each in stored.items()
    ]
    metadata = dict(checkpoint.config) | {"llama.attention.layer_norm_rms_epsilon": 1e-5}
    write_gguf(path, metadata.pop("general.architecture"), metadata, tensors)


def make(path: Path, model: str, type: str, scratch: Path, quantizer: str) -> None:
    """A file that exists is whole."""
    source, float_type, _ = MODELS[model]
    floats, unfinished = scratch / "floats.gguf", scratch / "unfinished.gguf"
    if source is None:
        write_random(path, LLAMA_3B, type)
    elif type == float_type:
        convert(source, path, type)
    else:
        if not floats.exists():
            convert(source, floats, float_type)
        outcome = subprocess.run([quantizer, floats, unfinished, type], capture_output=True, errors="replace")
        if outcome.returncode:
            sys.exit(f"{quantizer} failed:\n{outcome.stderr[-2000:]}")
        unfinished.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.files", description="Make the benchmark GGUF files.")
    parser.add_argument("folder", type=Path, help="for about 21 GB of files; those that exist are kept")
    parser.add_argument("--llama-quantize", default="llama-quantize", metavar="PATH", help="default: found on PATH")
    parser.add_argument("--files", default="*", metavar="GLOB", help="make only the files whose names match")
    arguments = parser.parse_args()
    if shutil.which(arguments.llama_quantize) is None:
        parser.error(f"{arguments.llama_quantize} was not found. Install llama.cpp, or pass --llama-quantize PATH.")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for model, (_, _, types) in MODELS.items():
        with tempfile.TemporaryDirectory(dir=arguments.folder, prefix=".scratch-") as scratch:
            for type in types:
                path = arguments.folder / f"{model}-{type}.gguf"
                if fnmatch.fnmatch(path.name, arguments.files) and not path.exists():
                    print(f"Making {path.name}", file=sys.stderr)
                    make(path, model, type, Path(scratch), arguments.llama_quantize)
    for name in fnmatch.filter(MIXTURES, arguments.files):
        if not (arguments.folder / name).exists():
            write_mixture(arguments.folder / name)


if __name__ == "__main__":
    main()

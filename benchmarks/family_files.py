"""Makes random GGUF files with the layer shapes of GPT-OSS and Qwen3.6: python -m benchmarks.family_files FOLDER"""

import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

from benchmarks.files import WEIGHT_DEVIATION, Config, FileMaker, download_smollm2, draw_blocks, folder_arguments
from tests.support import gguf_writer
from tests.support.real_shapes import MODELS, tensor_shapes, write_header

LAYERS = 4
FILE_TYPES = {"gpt-oss-20B": "MXFP4_MOE", "Qwen3.6-27B": "Q4_K_M", "Qwen3.6-35B-A3B": "Q4_K_M"}
# Keeps all that llama-quantize chooses types by: the names, the depth, the query group and rows of whole blocks.
MINIATURE: Config = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 1024}
FEWER_EXPERTS: Config = {"num_experts": 16, "moe_intermediate_size": 256}
# A token's own embedding then outweighs what attention mixes in, so that neighbours choose different experts.
EMBEDDING_DEVIATION = 2.0


def random_values(random: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name.endswith("norm.weight"):
        return np.ones(shape, np.float32)
    if name.endswith("ssm_a"):
        return -np.exp(random.uniform(-5, 0, shape)).astype(np.float32)
    deviation = EMBEDDING_DEVIATION if name == "token_embd.weight" else 0.5 if "conv1d" in name else WEIGHT_DEVIATION
    return deviation * random.standard_normal(shape, np.float32)


def write_miniature(path: Path, config: Config) -> None:
    random = np.random.default_rng(0)
    config = config | MINIATURE | (FEWER_EXPERTS if "num_experts" in config else {})
    writer = gguf_writer.start_gguf(path, config, "F32")
    gguf_writer.add_tokenizer(writer, path.parent, config)
    for name, shape in tensor_shapes(config).items():
        writer.add_tensor(name, random_values(random, name, shape))
    gguf_writer.finish_gguf(writer)


def write_enlarged(path: Path, miniature: Path, config: Config, type: str) -> None:
    random, shapes = np.random.default_rng(0), tensor_shapes(config)
    pools = {tensor.name: tensor for tensor in gguf.GGUFReader(miniature).tensors}
    writer = gguf_writer.start_gguf(path, config, type)
    gguf_writer.add_tokenizer(writer, download_smollm2("135M", weights=False), config)
    write_header(writer, shapes, {name: pool.tensor_type for name, pool in pools.items()})
    for name, shape in shapes.items():
        is_float = pools[name].tensor_type == gguf.GGMLQuantizationType.F32
        values = random_values(random, name, shape) if is_float else draw_blocks(random, pools[name], shape)
        writer.write_tensor_data(values)
    writer.close()


def main() -> None:
    arguments = folder_arguments("family_files", "Make random files with the shapes of GPT-OSS and Qwen3.6.", 9)
    with tempfile.TemporaryDirectory(dir=arguments.folder, prefix=".scratch-") as scratch:
        floats, packed, draft = (Path(scratch, f"{name}.gguf") for name in ("floats", "packed", "unfinished"))
        for model, type in FILE_TYPES.items():
            path = arguments.folder / f"{model}-{LAYERS}L.gguf"
            if path.exists() or not path.match(arguments.files):
                continue
            print(f"Making {path.name}", file=sys.stderr)
            config = MODELS[model] | {"num_hidden_layers": LAYERS}
            write_miniature(floats, config)
            FileMaker(arguments.folder, Path(scratch), arguments.llama_quantize).quantize(floats, packed, type)
            write_enlarged(draft, packed, config, type)
            draft.replace(path)


if __name__ == "__main__":
    main()

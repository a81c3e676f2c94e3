"""llama.cpp, through llama-cpp-python: whole requests, single passes by its low-level binding, and a whole start."""

import argparse
import ctypes
import json
import logging
import random
import time
from contextlib import AbstractContextManager
from pathlib import Path

import llama_cpp

SEED_DEPTH = 64
LARGEST_BATCH = 256


class LlamaCppRequests(AbstractContextManager):
    def __init__(self, path: Path, threads: int, context: int) -> None:
        self.version = llama_cpp.__version__
        self.model = llama_cpp.Llama(
            str(path), n_ctx=context, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
        )
        self.complete(list(range(1000, 1004)), 4)  # pages the weights in

    def __exit__(self, *_: object) -> None:
        self.model.close()

    def complete(self, token_ids: list[int], max_tokens: int, temperature: float = 0.0) -> dict[str, float]:
        """Times one request."""
        self.model.reset()
        vocabulary, start, times = llama_cpp.llama_model_get_vocab(self.model.model), time.perf_counter(), []
        for token in self.model.generate(token_ids, temp=temperature):
            times.append(1000 * (time.perf_counter() - start))
            if len(times) == max_tokens or llama_cpp.llama_vocab_is_eog(vocabulary, token):
                break
        return {"wall_ms": times[-1], "decode_ms": times[-1] - times[0], "tokens": len(times)}


class LlamaCppModel(AbstractContextManager):
    def __init__(self, path: Path) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama_cpp.llama_backend_init()
        self.handle = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.handle:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self.version = llama_cpp.__version__
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.handle))

    def __exit__(self, *_: object) -> None:
        llama_cpp.llama_model_free(self.handle)


class LlamaCppContext(AbstractContextManager):
    """A context whose cache holds `depth` positions: none, or 64 times a power of two."""

    def __init__(self, model: LlamaCppModel, threads: int, flash_attention: bool, depth: int) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = depth + LARGEST_BATCH
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        # The second sequence is only for doubling the first.
        options.n_seq_max, options.kv_unified = 2, True
        self.handle = llama_cpp.llama_init_from_model(model.handle, options)
        self.memory = llama_cpp.llama_get_memory(self.handle)
        self.batch = llama_cpp.llama_batch_init(LARGEST_BATCH, 0, 1)
        self.vocabulary_size = model.vocabulary_size
        self.depth = 0
        if depth:
            self.decode_ms(SEED_DEPTH, all_logits=False)
            self.depth = SEED_DEPTH
        while self.depth < depth:
            self.double_cache()
        self.pass_ms(1)  # pages the weights in, and rotates the copied keys to their new positions

    def __exit__(self, *_: object) -> None:
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.handle)

    def pass_ms(self, rows: int, all_logits: bool = True) -> float:
        elapsed = self.decode_ms(rows, all_logits)
        if not llama_cpp.llama_memory_seq_rm(self.memory, 0, self.depth, -1):  # A recurrent state cannot go back.
            llama_cpp.llama_memory_clear(self.memory, False)
            self.depth = 0
        return elapsed

    def decode_ms(self, rows: int, all_logits: bool) -> float:
        batch = self.batch
        batch.n_tokens = rows
        for row in range(rows):
            batch.token[row], batch.pos[row] = random.randrange(self.vocabulary_size), self.depth + row
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            batch.logits[row] = all_logits or row == rows - 1
        start = time.perf_counter()
        if status := llama_cpp.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self.handle)
        return 1000 * (time.perf_counter() - start)

    def double_cache(self) -> None:
        """Appends a copy of the cache to itself: a pass then reads as many cells as after minutes of real prefill."""
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self.handle, 0))()
        llama_cpp.llama_state_seq_get_data(self.handle, state, len(state), 0)
        if not llama_cpp.llama_state_seq_set_data(self.handle, state, len(state), 1):
            raise RuntimeError("llama.cpp refused a copy of its own cache")
        llama_cpp.llama_memory_seq_add(self.memory, 1, 0, -1, self.depth)
        llama_cpp.llama_memory_seq_cp(self.memory, 1, 0, 0, -1)
        llama_cpp.llama_memory_seq_rm(self.memory, 1, 0, -1)
        self.depth *= 2


def main() -> None:
    """Prints the first token of a chat, for timing a start."""
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt")
    parser.add_argument("--model", required=True)
    parser.add_argument("--threads", type=int, required=True)
    for switch in ("--repack", "--flash-attention"):
        parser.add_argument(switch, action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    # Without repacking, the weights run from the mapped file. `Llama` has no argument for that.
    loading = llama_cpp.llama_model_default_params()
    loading.use_extra_bufts = arguments.repack
    llama_cpp.llama_cpp.llama_model_default_params = lambda: loading
    threads = {"n_threads": arguments.threads, "n_threads_batch": arguments.threads}
    model = llama_cpp.Llama(arguments.model, n_ctx=512, flash_attn=arguments.flash_attention, verbose=False, **threads)
    reply = model.create_chat_completion([{"role": "user", "content": arguments.prompt}], max_tokens=1)
    print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()

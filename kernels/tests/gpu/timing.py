"""Times each kernel and decoding steps at DeepSeek's shapes, beside torch and the card's copy bandwidth."""

import argparse
import gc
import math
import statistics
import time
from array import array
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import cached_property, partial
from multiprocessing import get_context

import torch
import triton
from torch.nn import functional

from random_models import FEWER_EXPERTS, QUANTIZERS, V2_LITE, V4_FLASH, V32, random_matrix, random_model, shortened
from text_generation_kernels.backend import Chunk, CompressorWeights, HyperConnectionGates, Rotation
from text_generation_kernels.gpu.backend import TritonBackend
from text_generation_kernels.moe import Expert, Routing
from text_generation_kernels.paging import PagedCache
from text_generation_kernels.sampling import SAMPLE_GROUP_SIZE, RandomSampling, SampleRequest
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.shard import kv_cache
from text_generation_server.shard.kv_cache import BLOCK_SIZE
from text_generation_server.shard.model_runner import ModelRunner

# The targets on an H100: FP8's speed-up over torch's bf16 GEMM, and the fraction of the copy bandwidth in decoding.
TARGET_FP8_SPEEDUP = 1.4
TARGET_BANDWIDTH_FRACTION = 0.7
# The sizes of DeepSeek-V2-Lite.
HIDDEN_SIZE = 2048
EXPERT_SIZE = 1408
NUM_EXPERTS = 64
TOP_K = 6
NUM_HEADS = 16
VOCAB_SIZE = 102400
# The bytes of one weight in each format, with its share of the scales.
WEIGHT_BYTES = {None: 2, "fp8": 1, "int8": 1.0625, "int4": 0.5625, "mxfp4": 0.5625}
# A part of the timings takes about this much GPU memory, on average.
PART_BYTES = 5 << 30


def gpu_seconds(run):
    """Returns the median time of `run` on the GPU. It runs as a CUDA graph, as decoding does, with a cold L2 cache."""
    run()
    graph = torch.cuda.CUDAGraph()
    flush = torch.zeros(1 << 28, dtype=torch.uint8, device="cuda")
    times = []
    with torch.cuda.graph(graph):
        run()
    for _ in range(21):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Flushing by a read leaves nothing to be written back, and lasts long enough to hide the graph's launch.
        flush.max()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def wall_seconds(run):
    times = []
    for _ in range(31):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


class Timing:
    """The benchmarks. `seconds` times a function on the GPU, and `host_seconds` times it on the host."""

    def __init__(self, ops, seconds=gpu_seconds, host_seconds=wall_seconds):
        self.ops = ops
        self.seconds = seconds
        self.host_seconds = host_seconds
        self.random = partial(torch.randn, device=ops.device, dtype=ops.dtype)

    @cached_property
    def bandwidth(self):
        source = torch.empty(1 << 30, dtype=torch.uint8, device=self.ops.device)
        # A copy reads each byte and writes it.
        return 2 * source.nbytes / self.seconds(partial(torch.empty_like(source).copy_, source))

    def show(self, name, run, num_bytes=None, baseline=None, target=None):
        """Times `run`, and prints a line.

        `num_bytes` is what it must read and write, and `baseline` is torch's way to do the same. `target` is the least
        speed-up over the baseline or, with no baseline, the least fraction of the copy bandwidth.
        """
        seconds = self.seconds(run)
        ratio = None
        notes = []
        if num_bytes:
            ratio = num_bytes / seconds / self.bandwidth
            notes.append(f"{ratio:4.0%} of copy bandwidth")
        if baseline:
            ratio = self.seconds(baseline) / seconds
            notes.append(f"{ratio:4.2f}× torch's speed")
        if target:
            notes.append(f"target {target}: {'met' if ratio >= target else 'MISSED'}")
        print(f"{name:52} {seconds * 1e6:9.1f} µs  {', '.join(notes)}", flush=True)

    def weight(self, shape, layout):
        return random_matrix(shape, self.ops.device, QUANTIZERS.get(layout))

    def gemms(self, layout):
        for shape in (3072, HIDDEN_SIZE), (HIDDEN_SIZE, 10944), (7168, 7168):
            plain = self.random(shape)
            matrix = self.ops.pack_matrix(self.weight(shape, layout))
            for rows in 1, 32, 4096:
                x = self.random(rows, shape[1])
                self.show(
                    f"GEMM, {rows} × {shape[1]} → {shape[0]}, {layout or 'bf16'}",
                    partial(self.ops.linear, x, matrix),
                    num_bytes=plain.numel() * WEIGHT_BYTES[layout] if rows < 4096 else None,
                    baseline=partial(functional.linear, x, plain),
                    target=TARGET_FP8_SPEEDUP if layout == "fp8" and rows == 4096 else None,
                )

    def experts(self, layout):
        def expert(size):
            shapes = (size, HIDDEN_SIZE), (size, HIDDEN_SIZE), (HIDDEN_SIZE, size)
            return Expert(*(self.ops.moe.pack_projection(self.weight(shape, layout)) for shape in shapes))

        experts = self.ops.moe.pack_experts([expert(EXPERT_SIZE)] * NUM_EXPERTS, expert(2 * EXPERT_SIZE))
        for tokens in 1, 8, 32, 4096:
            topk = self.ops.moe.route(self.random(tokens, NUM_EXPERTS).float(), Routing(TOP_K))
            num_routed = TOP_K if topk.ids.is_meta else len(topk.ids.unique())
            # The shared expert is as large as two routed ones.
            num_experts = num_routed + 2
            self.show(
                f"experts, {tokens} tokens, {layout or 'bf16'}",
                partial(self.ops.moe.experts, self.random(tokens, HIDDEN_SIZE), experts, topk),
                num_bytes=num_experts * 3 * HIDDEN_SIZE * EXPERT_SIZE * WEIGHT_BYTES[layout],
                target=TARGET_BANDWIDTH_FRACTION if layout == "fp8" and tokens < 4096 else None,
            )

    def mla_decode(self):
        cases = (NUM_HEADS, 1, 4096), (NUM_HEADS, 1, 131072), (NUM_HEADS, 32, 4096), (128, 32, 4096)
        for dtype in self.ops.dtype, torch.float8_e4m3fn:
            for heads, batch, context in cases:
                tables = torch.randperm(batch * context // BLOCK_SIZE).view(batch, -1).tolist()
                keys = self.random(batch * context // BLOCK_SIZE, 1, BLOCK_SIZE, 576).to(dtype)
                metadata = self.ops.build_attention_metadata([Chunk(context - 1, 1, table) for table in tables])
                # One short context takes little more than a launch, and 128 heads are bound by arithmetic.
                has_target = heads == NUM_HEADS and batch * context == 131072 and dtype == self.ops.dtype
                self.show(
                    f"MLA decode, {heads} heads, {batch} × {context}, {str(dtype).removeprefix('torch.')}",
                    partial(self.ops.attention, self.random(batch, heads, 576), keys, keys[..., :512], metadata, 0.05),
                    num_bytes=keys.nbytes,
                    target=TARGET_BANDWIDTH_FRACTION if has_target else None,
                )

    def attention(self):
        sdpa = partial(functional.scaled_dot_product_attention, enable_gqa=True)
        tokens = 4096
        q, k, v = (self.random(tokens, NUM_HEADS, head_dim) for head_dim in (192, 192, 128))
        metadata = self.ops.build_attention_metadata([Chunk(0, tokens, range(tokens))])
        self.show(
            f"expanded MLA prefill, 192/128, {tokens} tokens",
            partial(self.ops.attention, q, k[:, :, None], v[:, :, None], metadata, 0.07),
            baseline=partial(sdpa, *(x.transpose(0, 1)[None] for x in (q, k, v)), is_causal=True),
        )
        for batch, length in (1, tokens), (32, 1):
            q = self.random(batch, 32, length, 128)
            k, v = self.random(2, batch, 8, tokens, 128)
            paged = [x.unflatten(2, (-1, BLOCK_SIZE)).transpose(1, 2).flatten(0, 1).contiguous() for x in (k, v)]
            tables = torch.arange(len(paged[0])).view(batch, -1).tolist()
            metadata = self.ops.build_attention_metadata([Chunk(tokens - length, length, table) for table in tables])
            self.show(
                f"GQA, {batch} × {length} on {tokens} keys",
                partial(self.ops.attention, q.transpose(1, 2).flatten(0, 1).contiguous(), *paged, metadata, 0.09),
                num_bytes=2 * k.nbytes if length == 1 else None,
                baseline=partial(sdpa, q, k, v, is_causal=length > 1),
            )

    def paged_cache(self, batch, length, context, head_dim, compress_ratio=1):
        """Returns a random cache, as the last `length` tokens of each of `batch` sequences see it."""
        tables = torch.randperm(batch * context // BLOCK_SIZE).view(batch, -1).tolist()
        chunks = [Chunk(context - length, length, table) for table in tables]
        ids = range(batch * length)
        block_tables = ForwardBatch(self.ops, BLOCK_SIZE, chunks, ids, ids).full_blocks().block_tables
        cache = self.random(batch * context // BLOCK_SIZE, 1, math.ceil(BLOCK_SIZE / compress_ratio), head_dim)
        return PagedCache(cache, block_tables, compress_ratio)

    def sparse_attention(self):
        ops = self.ops
        for name, compress_ratio, top_k, heads, head_dim in ("V3.2", 1, 2048, NUM_HEADS, 576), ("V4", 4, 512, 64, 512):
            for batch, length, context in (1, 1, 131072), (32, 1, 32768), (1, 4096, 32768):
                tokens = batch * length
                case = f"{name}, {batch} × {length} at {context}"
                keys = self.paged_cache(batch, length, context, 128, compress_ratio)
                entries = self.paged_cache(batch, length, context, head_dim, compress_ratio)
                select = partial(ops.indexer_topk, self.random(tokens, 64, 128), self.random(tokens, 64), keys, top_k)
                self.show(f"indexer, {case}", select, num_bytes=keys.cache.nbytes if length == 1 else None)
                sources = [entries._replace(topk_indices=select())]
                num_keys = top_k
                if name == "V4":
                    sources.insert(0, self.paged_cache(batch, length, context, head_dim)._replace(window=128))
                    num_keys += 128
                attend = partial(ops.sparse_attention, self.random(tokens, heads, head_dim), sources, 512, 0.05)
                num_bytes = batch * num_keys * head_dim * 2 if length == 1 else None
                self.show(f"sparse attention, {case}", attend, num_bytes)

    def compressor_and_hyper_connections(self):
        ops = self.ops
        random_float32 = partial(self.random, dtype=torch.float32)
        for tokens in 1, 4096:
            for ratio, channels in (4, 1024), (128, 512):
                projections = self.paged_cache(1, tokens, 4096, 2 * channels)
                entries = self.paged_cache(1, tokens, 4096, 512, ratio)
                weights = CompressorWeights(random_float32(ratio, channels), random_float32(512), 1e-6)
                rotation = Rotation(*random_float32(2, tokens, 32), "interleaved")
                compress = partial(ops.compress, projections, weights, rotation, entries)
                self.show(f"compression by {ratio}, {tokens} tokens", compress)
            streams = self.random(tokens, 4, 4096)
            gates = HyperConnectionGates(random_float32(24), random_float32(24), 1e-6, 1e-6, 20)
            pre = partial(ops.hc_pre, streams, random_float32(tokens, 24), gates)
            self.show(f"hc_pre, {tokens} tokens", pre, 1.25 * streams.nbytes)
            post = partial(ops.hc_post, streams, *pre())
            self.show(f"hc_post, {tokens} tokens", post, 2.25 * streams.nbytes)

    def small_ops(self):
        ops = self.ops
        table = ops.pack_matrix(self.weight((VOCAB_SIZE, HIDDEN_SIZE), None))
        for tokens in 1, 4096:
            x, residual = self.random(2, tokens, HIDDEN_SIZE)
            weight = self.random(HIDDEN_SIZE).float()
            slots = torch.arange(tokens, device=ops.device)
            self.show(f"embedding, {tokens} tokens", partial(ops.embed, slots, table), 2 * x.nbytes)
            self.show(f"norm, {tokens} tokens", partial(ops.rms_norm, x, weight, 1e-6, residual), 4 * x.nbytes)
            logits = self.random(tokens, NUM_EXPERTS).float()
            self.show(f"routing, {tokens} tokens", partial(ops.moe.route, logits, Routing(TOP_K)))
            parts = [self.random(tokens, *shape) for shape in ((NUM_HEADS, 64), (1, 64), (1, 512))]
            cache = self.random(128, 1, BLOCK_SIZE, 576)
            rotation = Rotation(*self.random(2, tokens, 32).float(), "interleaved")
            run = partial(ops.apply_rope_and_cache, *parts, rotation, slots, (cache[..., 512:], cache[..., :512]))
            self.show(f"RoPE and cache write, {tokens} tokens", run, 2 * sum(part.nbytes for part in parts))

    def sample(self, logits, random=None):
        wait = self.ops.sample(logits, [SampleRequest(row, random=random) for row in range(len(logits))])
        if not logits.is_meta:
            wait()

    def sampling(self):
        logits = 3 * self.random(32, VOCAB_SIZE)
        noise = array("f", [1] * (SAMPLE_GROUP_SIZE + VOCAB_SIZE // SAMPLE_GROUP_SIZE))
        for name, random in ("greedy", None), ("top_p", RandomSampling(1, 0, 0.9, 0, 0, noise.tobytes())):
            seconds = self.host_seconds(partial(self.sample, logits, random))
            print(f"{f'sampling, 32 rows, {name}':52} {seconds * 1e6:9.1f} µs", flush=True)

    def decoding(self, name, config, quantize, cases):
        """Times whole decoding steps on the host, as a request sees them."""
        runner = self.model_runner(config, quantize, max(batch * context for batch, context in cases))
        for batch, context in cases:
            tables = torch.arange(batch * context // BLOCK_SIZE).view(batch, -1).tolist()
            ids = range(batch)
            chunks = [Chunk(context - 1, 1, table) for table in tables]
            step = self.host_seconds(partial(self.decode_step, runner, chunks, ids))
            case = f"{name}, {config['num_hidden_layers']} layers, decoding {batch} × {context}"
            print(f"{case:52} {step * 1e6:9.1f} µs  {batch / step:.0f} tokens/s", flush=True)

    def decode_step(self, runner, chunks, ids):
        (logits,) = runner.execute(chunks, ids, ids).logits
        self.sample(logits.tensor)

    def model_runner(self, config, quantize, tokens):
        model = random_model(config, self.ops, quantize)
        caches = kv_cache.allocate(model, self.ops, tokens // BLOCK_SIZE)
        for tensor in caches.tensors():
            tensor.normal_()
        runner = ModelRunner(model, self.ops, caches)
        runner.capture_graphs([1, 8, 32])
        return runner

    def parts(self, v2_lite):
        """Returns all the timings, as functions that can run in separate processes."""
        sparse_cases = [(1, 4096), (1, 131072), (32, 4096)]
        return [
            *(partial(kernel, layout) for kernel in (self.gemms, self.experts) for layout in WEIGHT_BYTES),
            self.mla_decode,
            self.attention,
            self.sparse_attention,
            self.compressor_and_hyper_connections,
            self.small_ops,
            self.sampling,
            partial(self.decoding, "V2-Lite in fp8", v2_lite, "fp8", [(1, 1024), (8, 1024), (32, 1024)]),
            partial(self.decoding, "V3.2", shortened(V32) | FEWER_EXPERTS, "fp8", sparse_cases),
            partial(self.decoding, "V4-Flash", shortened(V4_FLASH) | FEWER_EXPERTS, "v4", sparse_cases),
        ]


def once(run):
    """Stands in for a timer, where the kernels only need to be launched."""
    run()
    return 1


def untimed_parts():
    """Returns parts that launch the same kernels as the timed ones, once each."""
    return Timing(TritonBackend(torch.device("cuda"), torch.bfloat16), once, once).parts(shortened(V2_LITE))


def compile_part(index):
    with redirect_stdout(None):
        untimed_parts()[index]()
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", type=int, metavar="CORES", help="only fill Triton's cache, on so many cores")
    arguments = parser.parse_args()
    _, gpu_bytes = torch.cuda.mem_get_info()
    if arguments.compile:
        workers = max(1, min(arguments.compile, gpu_bytes // PART_BYTES))
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            # The last parts compile the most, so they start first.
            for future in [pool.submit(compile_part, index) for index in reversed(range(len(untimed_parts())))]:
                future.result()
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}", flush=True)
    timing = Timing(TritonBackend(torch.device("cuda"), torch.bfloat16))
    print(f"Copy bandwidth: {timing.bandwidth / 1e9:.0f} GB/s", flush=True)
    # The whole of V2-Lite takes 17 GB.
    for part in timing.parts(V2_LITE if gpu_bytes > 22 << 30 else shortened(V2_LITE)):
        part()


if __name__ == "__main__":
    main()

"""Times each kernel and decoding steps at DeepSeek's shapes, beside torch and the card's copy bandwidth."""

import argparse
import gc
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
from text_generation_server.shard.model_runner import ModelRunner

# The aims on an H100.
FP8_OVER_BF16, SHARE_OF_BANDWIDTH = 1.4, 0.7
HIDDEN, WIDTH, EXPERTS, TOP_K, HEADS, VOCABULARY = 2048, 1408, 64, 6, 16, 102400
# With scales.
WEIGHT_BYTES = {None: 2, "fp8": 1, "int8": 1.0625, "int4": 0.5625, "mxfp4": 0.5625}
# About the mean of the memory that the parts take.
PART_BYTES = 5 << 30


def gpu_seconds(run):
    """The median, in a graph as decoding runs, and with nothing of use in the L2 cache."""
    run()
    graph, flush, times = torch.cuda.CUDAGraph(), torch.zeros(1 << 28, dtype=torch.uint8, device="cuda"), []
    with torch.cuda.graph(graph):
        run()
    for _ in range(21):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # A read leaves nothing to be written back meanwhile, and lasts long enough to hide the graph's launch.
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
    def __init__(self, ops, seconds=gpu_seconds, host_seconds=wall_seconds):
        self.ops, self.seconds, self.host_seconds = ops, seconds, host_seconds
        self.random = partial(torch.randn, device=ops.device, dtype=ops.dtype)

    @cached_property
    def bandwidth(self):
        source = torch.empty(1 << 30, dtype=torch.uint8, device=self.ops.device)
        # A copy reads each byte and writes it.
        return 2 * source.nbytes / self.seconds(partial(torch.empty_like(source).copy_, source))

    def show(self, name, run, moved=None, beside=None, aim=None):
        """`moved` is the bytes that must be read and written, and `beside` is torch's way to do the same."""
        seconds, ratio, notes = self.seconds(run), None, []
        if moved:
            ratio = moved / seconds / self.bandwidth
            notes.append(f"{ratio:4.0%} of copy bandwidth")
        if beside:
            ratio = self.seconds(beside) / seconds
            notes.append(f"{ratio:4.2f}× torch's speed")
        if aim:
            notes.append(f"aim {aim}: {'met' if ratio >= aim else 'MISSED'}")
        print(f"{name:52} {seconds * 1e6:9.1f} µs  {', '.join(notes)}", flush=True)

    def matrix(self, shape, layout):
        return self.ops.pack_matrix(random_matrix(shape, self.ops.device, QUANTIZERS.get(layout)))

    def products(self, layout):
        for shape in (3072, HIDDEN), (HIDDEN, 10944), (7168, 7168):
            plain, matrix = self.random(shape), self.matrix(shape, layout)
            for rows in 1, 32, 4096:
                x = self.random(rows, shape[1])
                self.show(
                    f"product, {rows} × {shape[1]} → {shape[0]}, {layout or 'bf16'}",
                    partial(self.ops.linear, x, matrix),
                    moved=rows < 4096 and plain.numel() * WEIGHT_BYTES[layout],
                    beside=partial(functional.linear, x, plain),
                    aim=(layout, rows) == ("fp8", 4096) and FP8_OVER_BF16,
                )

    def experts(self, layout):
        def expert(width):
            return Expert(*(self.matrix(shape, layout) for shape in [(width, HIDDEN)] * 2 + [(HIDDEN, width)]))

        experts = self.ops.moe.pack_experts([expert(WIDTH)] * EXPERTS, expert(2 * WIDTH))
        for tokens in 1, 8, 32, 4096:
            choice = self.ops.moe.route(self.random(tokens, EXPERTS).float(), Routing(TOP_K))
            read = 2 + (len(choice.ids.unique()) if not choice.ids.is_meta else TOP_K)
            self.show(
                f"experts, {tokens} tokens, {layout or 'bf16'}",
                partial(self.ops.moe.experts, self.random(tokens, HIDDEN), experts, choice),
                moved=read * 3 * HIDDEN * WIDTH * WEIGHT_BYTES[layout],
                aim=layout == "fp8" and tokens < 4096 and SHARE_OF_BANDWIDTH,
            )

    def latent_attention(self):
        for dtype in self.ops.dtype, torch.float8_e4m3fn:
            for heads, batch, context in (HEADS, 1, 4096), (HEADS, 1, 131072), (HEADS, 32, 4096), (128, 32, 4096):
                tables = torch.randperm(batch * context // 32).view(batch, -1).tolist()
                keys = self.random(batch * context // 32, 1, 32, 576).to(dtype)
                spans = self.ops.build_attention_metadata([Chunk(context - 1, 1, table) for table in tables])
                self.show(
                    f"latent decoding, {heads} heads, {batch} × {context}, {str(dtype)[6:]}",
                    partial(self.ops.attention, self.random(batch, heads, 576), keys, keys[..., :512], spans, 0.05),
                    moved=keys.nbytes,
                    # One short context takes little more than a launch, and 128 heads are bound by arithmetic.
                    aim=(heads, batch * context, dtype) == (HEADS, 131072, self.ops.dtype) and SHARE_OF_BANDWIDTH,
                )

    def attention(self):
        sdpa, tokens = partial(functional.scaled_dot_product_attention, enable_gqa=True), 4096
        q, k, v = (self.random(tokens, HEADS, width) for width in (192, 192, 128))
        spans = self.ops.build_attention_metadata([Chunk(0, tokens, range(tokens))])
        self.show(
            f"expanded prefill, 192/128, {tokens} tokens",
            partial(self.ops.attention, q, k[:, :, None], v[:, :, None], spans, 0.07),
            beside=partial(sdpa, *(x.transpose(0, 1)[None] for x in (q, k, v)), is_causal=True),
        )
        for batch, length in (1, tokens), (32, 1):
            q, (k, v) = self.random(batch, 32, length, 128), self.random(2, batch, 8, tokens, 128)
            paged = [x.unflatten(2, (-1, 32)).transpose(1, 2).flatten(0, 1).contiguous() for x in (k, v)]
            tables = torch.arange(len(paged[0])).view(batch, -1).tolist()
            spans = self.ops.build_attention_metadata([Chunk(tokens - length, length, table) for table in tables])
            self.show(
                f"grouped queries, {batch} × {length} on {tokens} keys",
                partial(self.ops.attention, q.transpose(1, 2).flatten(0, 1).contiguous(), *paged, spans, 0.09),
                moved=length == 1 and 2 * k.nbytes,
                beside=partial(sdpa, q, k, v, is_causal=length > 1),
            )

    def rows(self, batch, length, context, width, stride=1):
        """As the last `length` tokens of each of `batch` sequences see them."""
        tables = torch.randperm(batch * context // 32).view(batch, -1).tolist()
        spans, ids = [Chunk(context - length, length, table) for table in tables], range(batch * length)
        places = ForwardBatch(self.ops, 32, spans, ids, ids).table(recent=False).block_tables
        return PagedCache(self.random(batch * context // 32, 1, -(-32 // stride), width), places, stride)

    def sparse_attention(self):
        ops = self.ops
        for name, stride, count, heads, width in ("V3.2", 1, 2048, HEADS, 576), ("V4", 4, 512, 64, 512):
            for batch, length, context in (1, 1, 131072), (32, 1, 32768), (1, 4096, 32768):
                tokens, case = batch * length, f"{name}, {batch} × {length} at {context}"
                keys, rows = (self.rows(batch, length, context, own, stride) for own in (128, width))
                select = partial(ops.indexer_topk, self.random(tokens, 64, 128), self.random(tokens, 64), keys, count)
                self.show(f"indexer, {case}", select, moved=length == 1 and keys.cache.nbytes)
                sources, seen = [rows._replace(topk_indices=select())], count
                if name == "V4":
                    sources.insert(0, self.rows(batch, length, context, width)._replace(window=128))
                    seen += 128
                attend = partial(ops.sparse_attention, self.random(tokens, heads, width), sources, 512, 0.05)
                self.show(f"sparse attention, {case}", attend, moved=length == 1 and batch * seen * width * 2)

    def compression_and_streams(self):
        ops, wide = self.ops, partial(self.random, dtype=torch.float32)
        for tokens in 1, 4096:
            for run, channels in (4, 1024), (128, 512):
                projections, entries = self.rows(1, tokens, 4096, 2 * channels), self.rows(1, tokens, 4096, 512, run)
                how = (
                    CompressorWeights(wide(run, channels), wide(512), 1e-6),
                    Rotation(*wide(2, tokens, 32), "interleaved"),
                )
                self.show(f"compression by {run}, {tokens} tokens", partial(ops.compress, projections, *how, entries))
            streams, gates = self.random(tokens, 4, 4096), HyperConnectionGates(wide(24), wide(24), 1e-6, 1e-6, 20)
            read = partial(ops.hc_pre, streams, wide(tokens, 24), gates)
            self.show(f"reading streams, {tokens} tokens", read, 1.25 * streams.nbytes)
            write = partial(ops.hc_post, streams, *read())
            self.show(f"writing streams, {tokens} tokens", write, 2.25 * streams.nbytes)

    def small_ops(self):
        ops, table = self.ops, self.matrix((VOCABULARY, HIDDEN), None)
        for tokens in 1, 4096:
            x, residual = self.random(2, tokens, HIDDEN)
            gain, slots = self.random(HIDDEN).float(), torch.arange(tokens, device=ops.device)
            self.show(f"embedding, {tokens} tokens", partial(ops.embed, slots, table), 2 * x.nbytes)
            self.show(f"norm, {tokens} tokens", partial(ops.rms_norm, x, gain, 1e-6, residual), 4 * x.nbytes)
            logits = self.random(tokens, EXPERTS).float()
            self.show(f"routing, {tokens} tokens", partial(ops.moe.route, logits, Routing(TOP_K)))
            parts = [self.random(tokens, *shape) for shape in ((HEADS, 64), (1, 64), (1, 512))]
            rows, rotation = self.random(128, 1, 32, 576), Rotation(*self.random(2, tokens, 32).float(), "interleaved")
            run = partial(ops.apply_rope_and_cache, *parts, rotation, slots, (rows[..., 512:], rows[..., :512]))
            self.show(f"rotary and cache, {tokens} tokens", run, 2 * sum(part.nbytes for part in parts))

    def sample(self, logits, draw=None):
        wait = self.ops.sample(logits, [SampleRequest(row, random=draw) for row in range(len(logits))])
        if not logits.is_meta:
            wait()

    def sampling(self):
        logits, clocks = (
            3 * self.random(32, VOCABULARY),
            array("f", [1] * (SAMPLE_GROUP_SIZE + VOCABULARY // SAMPLE_GROUP_SIZE)),
        )
        for name, draw in ("greedy", None), ("top_p", RandomSampling(1, 0, 0.9, 0, 0, clocks.tobytes())):
            seconds = self.host_seconds(partial(self.sample, logits, draw))
            print(f"{f'sampling, 32 rows, {name}':52} {seconds * 1e6:9.1f} µs", flush=True)

    def decoding(self, name, config, quantize, cases):
        """From Python to Python, as a request sees it."""
        passes = self.passes(config, quantize, max(batch * context for batch, context in cases))
        for batch, context in cases:
            tables, ids = torch.arange(batch * context // 32).view(batch, -1).tolist(), range(batch)
            spans = [Chunk(context - 1, 1, table) for table in tables]
            step = self.host_seconds(lambda spans=spans, ids=ids: self.sample(next(passes.logits(spans, ids, ids))))
            case = f"{name}, {config['num_hidden_layers']} layers, decoding {batch} × {context}"
            print(f"{case:52} {step * 1e6:9.1f} µs  {batch / step:.0f} tokens/s", flush=True)

    def passes(self, config, quantize, tokens):
        model = random_model(config, self.ops, quantize)
        caches = kv_cache.allocate(model, self.ops, tokens // 32)
        for layer in caches:
            for tensor in layer:
                tensor.normal_()
        passes = ModelRunner(model, self.ops, caches)
        passes.capture_graphs([1, 8, 32])
        return passes

    def parts(self, v2_lite):
        """All the timings, in parts that can run apart."""
        sparse_cases = [(1, 4096), (1, 131072), (32, 4096)]
        return [
            *(partial(kernel, layout) for kernel in (self.products, self.experts) for layout in WEIGHT_BYTES),
            self.latent_attention,
            self.attention,
            self.sparse_attention,
            self.compression_and_streams,
            self.small_ops,
            self.sampling,
            partial(self.decoding, "V2-Lite in fp8", v2_lite, "fp8", [(1, 1024), (8, 1024), (32, 1024)]),
            partial(self.decoding, "V3.2", shortened(V32) | FEWER_EXPERTS, "fp8", sparse_cases),
            partial(self.decoding, "V4-Flash", shortened(V4_FLASH) | FEWER_EXPERTS, "v4", sparse_cases),
        ]


def once(run):
    run()
    return 1


def untimed_parts():
    """They launch the same kernels as the timed ones."""
    return Timing(TritonBackend(torch.device("cuda"), torch.bfloat16), once, once).parts(shortened(V2_LITE))


def compile_part(index):
    with redirect_stdout(None):
        untimed_parts()[index]()
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", type=int, metavar="CORES", help="only fill Triton's cache, on so many cores")
    arguments, gpu_bytes = parser.parse_args(), torch.cuda.mem_get_info()[1]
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

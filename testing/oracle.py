"""Test oracles: transformers' results for a checkpoint, and a naive block-wise FP8 quantiser."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from stored_formats import is_projection
from tiny_models import edit_config, read_tensors, write_tensors

FP8_E4M3_MAX = 448


class Oracle:
    """A checkpoint run by transformers, with no KV cache. Tests take its results as the truth."""

    def __init__(self, folder, dtype=torch.float32):
        config = json.loads((Path(folder) / "config.json").read_text())
        with tempfile.TemporaryDirectory() as scratch:
            if config["model_type"] == "kimi_k2":
                folder = Path(shutil.copytree(folder, scratch, dirs_exist_ok=True))
                edit_config(folder, model_type="deepseek_v3")
            self.model, report = AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
            )
        # transformers fills a missing tensor with random values, and raises no error.
        assert not report["missing_keys"]
        if config["model_type"] == "deepseek_v2" and config.get("norm_topk_prob"):
            # transformers ignores this setting. Under it, DeepSeek's code normalises the routing weights instead of
            # scaling them.
            for name, module in self.model.named_modules():
                if name.endswith("mlp.gate"):
                    module.register_forward_hook(_normalize_routing)

    @torch.inference_mode()
    def distributions(self, ids):
        """Returns [tokens, vocab]. Row i holds the log-probabilities of the token that follows ids[: i + 1]."""
        return self.model(torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)

    def logprobs(self, ids):
        """Returns the log-probability of each token but the first."""
        return self.distributions(ids)[range(len(ids) - 1), ids[1:]].tolist()

    def greedy(self, ids, count):
        """Returns the next `count` tokens under greedy decoding."""
        tokens = []
        for _ in range(count):
            tokens.append(self.distributions(ids + tokens)[-1].argmax().item())
        return tokens


class DraftOracle:
    """The oracle for a checkpoint's MTP layer, which gives the logits of draft tokens.

    transformers skips the MTP layer, so its decoder layer is saved as the only layer of a second model.
    """

    def __init__(self, folder):
        self._main = Oracle(folder).model
        prefix = f"model.layers.{self._main.config.num_hidden_layers}."
        stored = read_tensors(folder)
        self._mtp_tensors = {name.removeprefix(prefix): x.float() for name, x in stored.items() if prefix in name}

        tensors = {name: stored[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
        tensors["model.norm.weight"] = self._mtp_tensors["shared_head.norm.weight"]
        for name, tensor in self._mtp_tensors.items():
            if name.startswith(("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")):
                tensors[f"model.layers.0.{name}"] = tensor
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copyfile(folder / "config.json", Path(scratch) / "config.json")
            write_tensors(Path(scratch), tensors)
            edit_config(Path(scratch), num_hidden_layers=1, first_k_dense_replace=0, num_nextn_predict_layers=0)
            self._layer = Oracle(scratch).model

    @torch.inference_mode()
    def logits(self, ids, drafts):
        """Returns the logits of the draft token that follows `ids` and the earlier draft tokens `drafts`."""
        states = self._main.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state[0]
        for depth in range(len(drafts) + 1):
            # Row i joins the embedding of token i + 1 to the hidden state of token i.
            embedded = self._main.model.embed_tokens(torch.tensor(ids[1:] + drafts[:depth]))
            x = torch.cat([self._norm(embedded, "enorm"), self._norm(states, "hnorm")], dim=1)
            x = x @ self._mtp_tensors["eh_proj.weight"].T
            last_state = self._layer.model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1:]
            states = torch.cat([states, last_state])
        return self._main.lm_head(states[-1])

    def _norm(self, x, name):
        return torch.rms_norm(x, x.shape[-1:], self._mtp_tensors[f"{name}.weight"], self._main.config.rms_norm_eps)


def _normalize_routing(module, inputs, outputs):
    logits, weights, ids = outputs
    return logits, weights / weights.sum(-1, keepdim=True), ids


def random_ids(count, seed=0, vocab_size=261):
    """Returns random token ids. They skip the five special tokens of the tiny models' tokenizer."""
    return torch.randint(5, vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def fp8_blocks(weight, block=(128, 128)):
    """Quantises a matrix to FP8, one block at a time. Returns the codes, the scales and the dequantised weights."""
    num_rows, num_columns = weight.shape
    block_rows, block_columns = block
    codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    values = torch.empty(weight.shape)
    scales = []
    for top in range(0, num_rows, block_rows):
        row_of_scales = []
        for left in range(0, num_columns, block_columns):
            area = slice(top, top + block_rows), slice(left, left + block_columns)
            scale = weight[area].float().abs().max() / FP8_E4M3_MAX
            codes[area] = (weight[area].float() / scale).to(torch.float8_e4m3fn)
            values[area] = codes[area].float() * scale
            row_of_scales.append(scale)
        scales.append(row_of_scales)
    return codes, torch.tensor(scales), values


def write_fp8_twins(source, stored, dequantized, block=(128, 128), keep=()):
    """Copies a checkpoint twice: to `stored` in DeepSeek's FP8 format, and to `dequantized` with those same weights.

    A tensor stays unquantised if its name contains one of the strings in `keep`.
    """
    as_codes = read_tensors(source)
    as_values = read_tensors(source)
    for name, weight in read_tensors(source).items():
        is_kept = any(part in name for part in keep)
        if is_projection(name.removesuffix(".weight")) and weight.dim() == 2 and not is_kept:
            as_codes[name], as_codes[f"{name}_scale_inv"], as_values[name] = fp8_blocks(weight, block)
    for folder, tensors in ((stored, as_codes), (dequantized, as_values)):
        write_tensors(shutil.copytree(source, folder), tensors)
    edit_config(stored, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block})
    return stored, dequantized

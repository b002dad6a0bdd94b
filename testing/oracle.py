"""What transformers computes for a checkpoint in float32, and FP8 blocks worked out the slow, obvious way."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from stored_formats import is_projection
from tiny_models import edit_config, read_tensors, write_tensors


class Oracle:
    def __init__(self, folder, dtype=torch.float32):
        config = json.loads((Path(folder) / "config.json").read_text())
        with tempfile.TemporaryDirectory() as scratch:
            if config["model_type"] == "kimi_k2":
                folder = Path(shutil.copytree(folder, scratch, dirs_exist_ok=True))
                edit_config(folder, model_type="deepseek_v3")
            self.model, report = AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
            )
        # It fills a missing tensor with noise, and carries on.
        assert not report["missing_keys"]
        if config["model_type"] == "deepseek_v2" and config.get("norm_topk_prob"):
            # It ignores this setting, under which DeepSeek's code normalises in place of scaling.
            for name, module in self.model.named_modules():
                if name.endswith("mlp.gate"):
                    module.register_forward_hook(_normalize_routing)

    @torch.inference_mode()
    def distributions(self, ids):
        """Row i has the log-probabilities of what follows ids[: i + 1]."""
        return self.model(torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)

    def logprobs(self, ids):
        """Of each token but the first."""
        return self.distributions(ids)[range(len(ids) - 1), ids[1:]].tolist()

    def greedy(self, ids, count):
        tokens = []
        for _ in range(count):
            tokens.append(self.distributions(ids + tokens)[-1].argmax().item())
        return tokens


class DraftOracle:
    """transformers skips the MTP layer, so that is saved as the only layer of a second model."""

    def __init__(self, folder):
        self._main = Oracle(folder).model
        prefix = f"model.layers.{self._main.config.num_hidden_layers}."
        stored = read_tensors(folder)
        self._own = own = {name.removeprefix(prefix): x.float() for name, x in stored.items() if prefix in name}
        tensors = {name: stored[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
        tensors["model.norm.weight"] = own["shared_head.norm.weight"]
        parts = "self_attn", "mlp", "input_layernorm", "post_attention_layernorm"
        tensors |= {f"model.layers.0.{name}": x for name, x in own.items() if name.startswith(parts)}
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copyfile(folder / "config.json", Path(scratch) / "config.json")
            write_tensors(Path(scratch), tensors)
            edit_config(Path(scratch), num_hidden_layers=1, first_k_dense_replace=0, num_nextn_predict_layers=0)
            self._layer = Oracle(scratch).model

    @torch.inference_mode()
    def logits(self, ids, guesses):
        """Of the draft that follows `ids` and then `guesses`."""
        states = self._main.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state[0]
        for depth in range(len(guesses) + 1):
            embedded = self._main.model.embed_tokens(torch.tensor(ids[1:] + guesses[:depth]))
            x = torch.cat([self._norm(embedded, "enorm"), self._norm(states, "hnorm")], dim=1)
            x = x @ self._own["eh_proj.weight"].T
            last = self._layer.model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1:]
            states = torch.cat([states, last])
        return self._main.lm_head(states[-1])

    def _norm(self, x, name):
        return torch.rms_norm(x, x.shape[-1:], self._own[f"{name}.weight"], self._main.config.rms_norm_eps)


def _normalize_routing(module, inputs, outputs):
    logits, weights, ids = outputs
    return logits, weights / weights.sum(-1, keepdim=True), ids


def random_ids(count, seed=0, vocab_size=261):
    return torch.randint(5, vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def fp8_blocks(weight, block=(128, 128)):
    """The codes, their scales, and the float32 weights that they stand for."""
    codes, values = torch.empty(weight.shape, dtype=torch.float8_e4m3fn), torch.empty(weight.shape)
    scales = []
    for top in range(0, weight.shape[0], block[0]):
        scales.append([])
        for left in range(0, weight.shape[1], block[1]):
            area = slice(top, top + block[0]), slice(left, left + block[1])
            scale = weight[area].float().abs().max() / 448
            codes[area] = (weight[area].float() / scale).to(torch.float8_e4m3fn)
            values[area] = codes[area].float() * scale
            scales[-1].append(scale)
    return codes, torch.tensor(scales), values


def write_fp8_twins(source, stored, dequantized, block=(128, 128), keep=()):
    """Copies a checkpoint twice: in DeepSeek's FP8 format, and with those same weights in float32."""
    as_codes, as_values = read_tensors(source), read_tensors(source)
    for name, weight in read_tensors(source).items():
        if is_projection(name.removesuffix(".weight")) and weight.dim() == 2 and not any(part in name for part in keep):
            as_codes[name], as_codes[f"{name}_scale_inv"], as_values[name] = fp8_blocks(weight, block)
    for folder, tensors in ((stored, as_codes), (dequantized, as_values)):
        write_tensors(shutil.copytree(source, folder), tensors)
    edit_config(stored, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block})
    return stored, dequantized

"""Tiny random language models of many architectures, and their plain forward pass."""

import torch
import transformers as hf

from tests.helpers.language_models import tiny_tokenizer

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_DENSE = _SIZES | {"intermediate_size": 16}
_GROUPED = _DENSE | {"num_key_value_heads": 1, "head_dim": 8}
_WINDOWS = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}

CAUSAL = {
    "bloom": _SIZES,
    "codegen": _SIZES | {"num_attention_heads": 4, "rotary_dim": 4},
    "cohere2": _GROUPED | _WINDOWS,
    "falcon": _SIZES | {"alibi": True},
    "gemma": _GROUPED,
    "gemma2": _GROUPED | _WINDOWS | {"attn_logit_softcapping": 0.5},
    "gpt2": _SIZES,
    "gpt_bigcode": _SIZES,
    "gpt_neo": _SIZES | {"attention_types": [[["global", "local"], 1]], "window_size": 10},
    "gpt_neox": _DENSE,
    "gpt_oss": _GROUPED | _WINDOWS | _EXPERTS,
    "granite": _GROUPED | {"logits_scaling": 2.0, "attention_multiplier": 0.7},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "llama": _GROUPED,
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 2},
    "mistral": _GROUPED | {"sliding_window": 10},
    "mixtral": _GROUPED | _EXPERTS,
    "mpt": _SIZES,
    "olmo2": _GROUPED,
    "opt": _SIZES | {"ffn_dim": 16, "word_embed_proj_dim": 16, "init_std": 0.3},
    "phi": _DENSE,
    "phi3": _GROUPED,
    "qwen3": _GROUPED,
    "xglm": _SIZES | {"ffn_dim": 16, "init_std": 0.3},
}

_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
ENCODER_DECODERS = {
    "bart": _SIDES | {"d_model": 16, "init_std": 0.3, "forced_eos_token_id": None},
    "pegasus": _SIDES | {"d_model": 16, "init_std": 0.3, "forced_eos_token_id": None},
    "mt5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
}


def random_lm(family="llama", **settings):
    """A model in evaluation mode, and its tokenizer."""
    is_causal = family in CAUSAL
    tokenizer = tiny_tokenizer("<s> $A" if is_causal else "$A </s>")
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    sizes = (CAUSAL | ENCODER_DECODERS)[family] | {"initializer_range": 0.3}
    config = hf.AutoConfig.for_model(family, **sizes | ids | settings)
    torch.manual_seed(0)
    auto = hf.AutoModelForCausalLM if is_causal else hf.AutoModelForSeq2SeqLM
    return auto.from_config(config).eval(), tokenizer


@torch.no_grad()
def plain_log_probability(model, prompt, answer):
    """The log-probability of some ids after others, from one call without a mask or a cache."""
    logits = model(input_ids=torch.tensor([prompt + answer[:-1]]), use_cache=False).logits
    return float(logits[0, -len(answer) :].log_softmax(dim=1)[range(len(answer)), answer].sum())

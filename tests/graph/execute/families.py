"""Shrunk language models of transformers, on rows that are padded unevenly."""

import functools

import torch

from tests.training.models import Task

WORDS = 53
_SIZES = {"vocab_size": WORDS, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2}
_ROUTING = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
SETTINGS = {
    "llama": _SIZES | _HEADS,
    "qwen2": _SIZES | _HEADS | {"tie_word_embeddings": True},
    "mistral": _SIZES | _HEADS | {"sliding_window": 4},
    "gpt2": {"vocab_size": WORDS, "n_embd": 24, "n_layer": 2, "n_head": 6, "n_positions": 32}
    | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop", "bos_token_id", "eos_token_id"), 0),
    "mixtral": _SIZES | _HEADS | _ROUTING | {"num_local_experts": 4},
    "qwen3_moe": _SIZES | _HEADS | _ROUTING | {"num_experts": 5, "moe_intermediate_size": 24, "head_dim": 4},
    "deepseek_v3": _SIZES
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "first_k_dense_replace": 1}
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16, "q_lora_rank": 12, "kv_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6},
    "gpt_oss": _SIZES | _HEADS | _ROUTING | {"num_local_experts": 4, "head_dim": 4, "sliding_window": 4},
}


def build(family, **changes):
    import transformers

    settings = SETTINGS[family] | {"initializer_range": 0.2} | changes
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def padded(count=7, length=11):
    """Every third row is padded on the left, and the others on the right."""
    tokens = torch.randint(WORDS, (count, length), generator=torch.Generator().manual_seed(0))
    masks = (
        torch.arange(length)
        < torch.tensor([length - 5 * row % (length - 2) for row in range(count)])[:, None]
    )
    masks[2::3] = masks[2::3].flip(1)
    return [
        {"input_ids": row, "attention_mask": mask.long(), "labels": row.masked_fill(~mask, -100)}
        for row, mask in zip(tokens, masks, strict=True)
    ]


def unpadded(count=7, length=11):
    return [{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in padded(count, length)]


def packed(count=7, length=11):
    """Each row has two documents."""

    def row(number, tokens):
        positions = torch.cat([torch.arange(first := 2 + number), torch.arange(length - first)])
        return {
            "input_ids": tokens,
            "position_ids": positions,
            "labels": tokens.masked_fill(positions == 0, -100),
        }

    return [row(number, each["input_ids"]) for number, each in enumerate(padded(count, length))]


def loss(model, batch):
    return model(**batch, use_cache="position_ids" not in batch).loss


def task(family, samples=padded, **changes):
    return Task(functools.partial(build, family, **changes), samples, loss)

"""Tiny random configurations of published architectures, against plain autograd."""

import numpy as np
import pytest
from oracles import assert_same_kernel, mean_kernel
from test_pytorch import autograd_pairs, torch
from zoo import N, normal, tokens

import ntrf_jax as ntrf

transformers, timm, peft = map(pytest.importorskip, ("transformers", "timm", "peft"))

TEXT = {"input_ids": 3 + tokens(5, 40).astype(int), "attention_mask": np.tri(N, 5, 1, dtype=int)}
IMAGES = normal(N, 3, 32, 32)
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 24, "num_key_value_heads": 1, "pad_token_id": 0}


def build_transformer(name, head="ForSequenceClassification", **options):
    config = transformers.AutoConfig.for_model(name, **options)
    return getattr(transformers, f"AutoModel{head}").from_config(config)


def build_adapter(config):
    return peft.get_peft_model(build_transformer("bert", **SIZES, intermediate_size=24), config)


def classify_text(module, x):
    return module(**x).logits


def predict_tokens(module, x):
    return module(**x).logits[:, 1, :3]


def translate_text(module, x):
    return module(**x, decoder_input_ids=x["input_ids"][:, :2]).logits[:, -1, :3]


def classify_images(module, x):
    return module(x)


ARCHITECTURES = {
    "roberta": (lambda: build_transformer("roberta", **SIZES, intermediate_size=24), classify_text),
    "deberta": (
        lambda: build_transformer(
            "deberta-v2", **SIZES, intermediate_size=24, relative_attention=True, pos_att_type="c2p"
        ),
        classify_text,
    ),
    "gpt2": (lambda: build_transformer("gpt2", "ForCausalLM", **SIZES), predict_tokens),
    "llama": (lambda: build_transformer("llama", **DECODER), classify_text),
    "mixtral": (
        lambda: build_transformer("mixtral", "ForCausalLM", **DECODER, num_local_experts=4),
        predict_tokens,
    ),
    "t5": (
        lambda: build_transformer(
            "t5", "ForSeq2SeqLM", vocab_size=50, d_model=16, d_kv=4, d_ff=24, num_layers=1
        ),
        translate_text,
    ),
    "lora": (
        lambda: build_adapter(peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)),
        classify_text,
    ),
    "dora": (lambda: build_adapter(peft.LoraConfig(r=2, use_dora=True)), classify_text),
    "ia3": (lambda: build_adapter(peft.IA3Config()), classify_text),
    "resnet": (lambda: timm.create_model("test_resnet", num_classes=2), classify_images),
    "efficientnet": (
        lambda: timm.create_model("test_efficientnet", num_classes=2),
        classify_images,
    ),
    "convnext": (
        lambda: timm.models.ConvNeXt(num_classes=2, depths=(1, 1, 1, 1), dims=(8, 8, 8, 8)),
        classify_images,
    ),
    "vit": (
        lambda: timm.models.VisionTransformer(
            img_size=32, patch_size=8, num_classes=2, embed_dim=16, depth=1, num_heads=2
        ),
        classify_images,
    ),
    "swin": (
        lambda: timm.models.SwinTransformer(
            img_size=32, num_classes=2, embed_dim=8, depths=(2,), num_heads=(2,), window_size=4
        ),
        classify_images,
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_group_matches_autograd(name):
    build_module, call = ARCHITECTURES[name]
    torch.manual_seed(0)
    module, x = build_module().eval(), IMAGES if call is classify_images else TEXT
    with torch.no_grad():
        for parameter in module.parameters():  # zeros and ones would hide mistakes
            parameter += 0.1 * torch.randn_like(parameter)
    names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    groups = {"first half": names[: len(names) // 2], "second half": names[len(names) // 2 :]}
    kernels = ntrf.layer_ntks(ntrf.as_model(module, groups=groups, call=call), x)
    assert all(parameter.grad is None for parameter in module.parameters())
    for actual, members in zip(kernels, groups.values(), strict=True):
        expected = mean_kernel(autograd_pairs(module, x, call, members.__contains__))
        assert_same_kernel(actual, expected, 1e-4)

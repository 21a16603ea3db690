"""Builds any architecture of transformers at a tiny size, with weights large enough for errors to show."""

import contextlib
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

HEADS = {
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
}
KINDS = sorted({kind for names in HEADS.values() for kind in names})
MOST_PARAMETERS = 40_000_000
VOCABULARY = 128
LARGEST_IMAGE = 256

LAYERS = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|(en|de)coder_num_hidden_layers|depth"
# The largest value that each key of a config keeps.
SIZES = {
    LAYERS: 2,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|n_inner|mlp_dim).*": 32,
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(n|num|moe_num)_(routed_|local_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k|zero_expert_num": 2,
    r"(n|num|topk)_group": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 6,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"first_k_dense_replace": 1,
    r".*lora_rank": 16,
    r"max_source_positions": 20,
}
WIDTH = r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|embedding_size)|dim"
HEAD_COUNTS = {r"(num_|n_|mamba_n_)(\w+_)?heads?|(\w+coder_)?attention_heads": 4}
HEAD_WIDTHS = {r"(.*_)?head_dim|d_kv|kv_channels": 12}
# What some configs leave out and their models need, and what a config works out for itself if it is left out.
NEEDED = {"vocab_size": VOCABULARY, "pad_token_id": 0, "num_key_value_heads": 2, "head_dim": 12}
NEEDED |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
DERIVED = ("out_features", "out_indices", "stage_names", "id2label", "label2id")


def shrunk(fields, sizes, needed):
    layers = next((value for key, value in fields.items() if re.fullmatch(LAYERS, str(key))), None)
    result = {}
    for key, value in fields.items():
        most = next((most for keys, most in sizes.items() if re.fullmatch(keys, str(key))), None)
        if key in DERIVED:
            continue
        if value is None:
            value = needed.get(key)
        elif isinstance(value, dict):
            value = shrunk(value, sizes, needed)
        elif type(value) is int and re.search("token_(id|index)$", str(key)) and value >= VOCABULARY:
            value = VOCABULARY - 1 - value % 20
        elif type(value) is int and most is not None:
            value = min(value, most)
        elif key == "image_size" and type(value) is int and type(fields.get("patch_size")) is int:
            value = min(value, 4 * fields["patch_size"]) if "depths" not in fields else value
        elif key == "mamba_d_head":
            value = "auto"
        elif LAYERS in sizes and isinstance(value, list) and len(value) == layers and layers > 2:
            # Two kinds of layer, if the model has them.
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        result[key] = value
    if result.get("num_key_value_heads") == 4 and fields["num_key_value_heads"] != fields.get(
        "num_attention_heads"
    ):
        result["num_key_value_heads"] = 2
    return result


def configs(kind):
    """From the smallest on, since sizes constrain each other in ways that only the model knows."""
    usual = transformers.AutoConfig.for_model(kind)
    narrow = SIZES | {WIDTH: 48} | HEAD_COUNTS
    deep = {keys: most for keys, most in narrow.items() if keys != LAYERS}
    for sizes, needed in [
        (narrow | HEAD_WIDTHS, {}),
        (narrow | HEAD_WIDTHS, NEEDED),
        (narrow, {}),
        (deep | HEAD_WIDTHS, {}),
        (narrow | {WIDTH: 512}, {}),
        (SIZES, {}),
    ]:
        with contextlib.suppress(Exception):
            yield type(usual).from_dict(shrunk(usual.to_dict(), sizes, needed))


def inputs(model, length, side=None):
    """A batch of two, whose second row has three tokens of padding on that side."""
    taken, config = inspect.signature(model.forward).parameters, model.config
    generator = torch.Generator().manual_seed(length)
    ids = torch.randint(4, 20, (2, length), generator=generator)
    mask = torch.ones_like(ids)
    if side is not None:
        mask[1, slice(3) if side == "left" else slice(-3, None)] = 0
    name = model.main_input_name
    if name == "pixel_values" or (hasattr(model, "get_text_features") and not model.can_generate()):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 64)
        if torch.tensor(size).max() > LARGEST_IMAGE:
            raise ValueError(f"image_size={size} is not tiny")
        shape = (
            getattr(vision, "num_channels", 3),
            *(size if isinstance(size, list | tuple) else (size, size)),
        )
        found = {"pixel_values": torch.randn(2, *shape, generator=generator)}
        if "input_ids" in taken:
            found |= {"input_ids": ids, "attention_mask": mask}
    elif name == "input_values":
        found = {name: torch.randn(2, 400 * length, generator=generator)}
        found["attention_mask"] = mask.sort(descending=True).values.repeat_interleave(400, 1)
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        found = {
            name: torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)
        }
    elif name == "input_features":
        bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
        found = {name: torch.randn(2, 8 * length, bins, generator=generator)}
        found["attention_mask"] = mask.sort(descending=True).values.repeat_interleave(8, 1)
    else:
        found = {"input_ids": ids, "attention_mask": mask}
    if "decoder_input_ids" in taken and config.is_encoder_decoder:
        found["decoder_input_ids"] = ids.flip(1)
    return found


def build(kind, **changes):
    """An eager model that has run, or None."""
    auto = getattr(transformers, next(head for head, names in HEADS.items() if kind in names))
    with contextlib.suppress(Exception):
        for config in configs(kind):
            with contextlib.suppress(Exception):
                config.update(changes)
                with torch.device("meta"):
                    if (
                        auto.from_config(config, attn_implementation="eager").num_parameters()
                        > MOST_PARAMETERS
                    ):
                        continue
                torch.manual_seed(0)
                model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
                with torch.no_grad():
                    for weight in model.parameters():
                        if weight.dim() == 2:
                            weight.normal_(std=weight.shape[1] ** -0.5)
                        elif weight.is_floating_point() and not weight.any():
                            weight.normal_(std=0.2)
                    model(**inputs(model, 9, "right"))
                return model
    return None

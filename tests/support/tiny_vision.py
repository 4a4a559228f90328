"""Small random checkpoints of models that see, and what transformers makes of their prompts."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from support import tiny_llama

_TILES = [f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3)]
MARKS = ["<image>", "<start>", "<end>", "<fake_token_around_image>", "<global-img>", *_TILES]
IMAGE, START, END = 258, 259, 260
_TEXT = tiny_llama.SETTINGS | {"vocab_size": 288, "pad_token_id": 287, "num_hidden_layers": 3}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 4}
_SIGLIP |= {"num_attention_heads": 2}
_QWEN = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 25}
_AXES = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 3, 3]}
}
_DEEP = _QWEN | {"deepstack_visual_indexes": [0, 2]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_HYBRID = tiny_llama.NEWER["qwen3_5_text"] | {"head_dim": 64}
_FOR_QWEN = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
_FOR_GEMMA = {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END}
_FOR_TILES = {"image_token_id": IMAGE, "pad_token_id": 287, "scale_factor": 2}
_SQUARE = _SIGLIP | {"image_size": 16}
# The settings of the whole, of the part for text, and of the tower
KINDS = {
    "idefics3": (_FOR_TILES, {"model_type": "llama"}, _SQUARE),
    "smolvlm": (_FOR_TILES, {"model_type": "llama"}, _SQUARE),
    "gemma3": (
        _FOR_GEMMA | {"mm_tokens_per_image": 16},
        tiny_llama.AWKWARD["gemma3_text"],
        _SIGLIP | {"image_size": 34, "vision_use_head": False},
    ),
    "qwen3_vl": (_FOR_QWEN | {"tie_word_embeddings": True}, _AXES | {"head_dim": 16}, _DEEP),
    "qwen3_vl_moe": (_FOR_QWEN, _AXES | _EXPERTS, _DEEP),
    "qwen3_5": (_FOR_QWEN, _AXES | _HYBRID, _QWEN),
}


def _template(placeholder):
    """As SmolVLM's, it makes nothing of a message that is a plain string."""
    part = "{% if x.type == 'image' %}" + placeholder + "{% else %}{{ x.text }}{% endif %}"
    content = "{% for x in m.content %}" + part + "{% endfor %}"
    return tiny_llama.TEMPLATE.replace("{{ m.content }}", content)


def _processor(kind):
    """transformers' own, but for its part for videos, which needs torchvision."""
    tokenizer = tiny_llama.tokenizer()
    tokenizer.add_tokens(MARKS, special_tokens=True)
    if kind == "gemma3":
        names = {"image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>"}
        tokenizer._set_model_specific_special_tokens(names)
        images = transformers.Gemma3ImageProcessorPil(size={"height": 34, "width": 34})
        return transformers.Gemma3Processor(images, tokenizer, _template("<start>"), 16)
    if kind.startswith("qwen"):
        sizes = {"shortest_edge": 64, "longest_edge": 64 * 48}
        images = transformers.Qwen2VLImageProcessorPil(size=sizes, patch_size=4)
        tokenizer._set_model_specific_special_tokens({"image_token": "<image>"})
        return _QwenProcessor(images, tokenizer, _template("<start><image><end>"))
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    return transformers.Idefics3Processor(images, tokenizer, 4, _template("<image>"))


class _QwenProcessor(transformers.ProcessorMixin):
    return_mm_token_type_ids = True
    replace_image_token = transformers.Qwen3VLProcessor.replace_image_token

    def __init__(self, image_processor, tokenizer, chat_template):
        self.image_token, self.image_token_id = "<image>", IMAGE
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def write(folder, kind):
    torch.manual_seed(0)
    whole, text, tower = KINDS[kind]
    parts = {"text_config": _TEXT | text, "vision_config": dict(tower)}
    config = transformers.AutoConfig.for_model(kind, **whole, **parts)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny_llama.randomised(model).save_pretrained(folder)
    _processor(kind).save_pretrained(folder)
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def turn(role, *parts):
    content = (
        {"text": x, "type": "text"} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    )
    return {"role": role, "content": list(content)}


def answer(folder, kind, messages, count):
    """The prompt's tokens, those of a greedy answer, and the logits of each of those."""
    processor = _processor(kind)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [x["image"] for said in messages for x in said["content"] if "image" in x]
    given = processor(
        text=text, images=images or None, add_special_tokens=False, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(**given, max_new_tokens=count, eos_token_id=None, **options)
    tokens = found.sequences[0].tolist()
    return tokens[:-count], tokens[-count:], torch.cat(found.logits).numpy()

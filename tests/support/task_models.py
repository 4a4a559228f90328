"""Small random models that embed, rerank and transcribe, written by their own libraries."""

import io
import json
import os
import string
from pathlib import Path

import av
import numpy as np
import tokenizers
import torch
import transformers

SPEECH = Path(__file__).parents[1] / "data" / "speech.wav"
TEXTS = ["The cat sat.", "", "A much longer line, of many words", "Hi", "the cat sat.", "Ünï 猫"]
LONG = "word " * 100
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
SIZES |= {"num_hidden_layers": 1, "max_position_embeddings": 48, "vocab_size": 128}
SIZES |= {"pad_token_id": 1, "bos_token_id": 0, "cls_token_id": 0}
SIZES |= {"eos_token_id": 2, "sep_token_id": 2}


def randomised(model):
    """Norms and biases too, which start as ones and zeros."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_scale), 0.3)
    return model.eval()


def letters(has_types=True, **options):
    """A tokenizer with a token for each letter, which tells capitals from small ones."""
    special = {
        "cls_token": "[CLS]",
        "pad_token": "[PAD]",
        "sep_token": "[SEP]",
        "unk_token": "[UNK]",
    }
    names = [*special.values(), *string.ascii_letters, *string.digits, *string.punctuation]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(names)}, [], unk_token="[UNK]")
    native = tokenizers.Tokenizer(model)
    native.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    native.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=native, model_input_names=inputs, **special, **options
    )


def encoder(folder, family="bert", kind=transformers.AutoModel, tokenizer=None, **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    randomised(kind.from_config(config)).save_pretrained(folder)
    (tokenizer or letters(has_types=family == "bert")).save_pretrained(folder)
    return folder


def classifier(folder, family="bert", **settings):
    kind = transformers.AutoModelForSequenceClassification
    return encoder(folder, family, kind, **{"num_labels": 1} | settings)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def whisper(folder):
    """Its window is two seconds long."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.WhisperTokenizer({x: n for n, x in enumerate(alphabet)}, [])
    markers = "startoftranscript en de fr translate transcribe startofprev nospeech notimestamps"
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{x}|>" for x in markers.split()]})
    tokenizer.add_tokens([f"<|{n / 50:.2f}|>" for n in range(101)])

    def token(name):
        return tokenizer.convert_tokens_to_ids(f"<|{name}|>")

    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), token("endoftext"))
    ends["decoder_start_token_id"] = token("startoftranscript")
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{half}_{name}": x for half in ("encoder", "decoder") for name, x in halves.items()}
    sizes |= {"max_source_positions": 100, "max_target_positions": 32, "d_model": 16}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer), begin_suppress_tokens=None, **sizes, **ends
    )
    model = randomised(transformers.WhisperForConditionalGeneration(config))
    model.proj_out.weight.data[token("0.00") :] *= 0.7  # or it would write nothing but times
    model.generation_config = transformers.GenerationConfig(
        lang_to_id={f"<|{x}|>": token(x) for x in ("en", "de", "fr")},
        task_to_id={x: token(x) for x in ("translate", "transcribe")},
        no_timestamps_token_id=token("notimestamps"),
        prev_sot_token_id=token("startofprev"),
        suppress_tokens=[*range(94, 256), *map(token, markers.split()[:-1])],
        begin_suppress_tokens=[token("endoftext")],
        max_initial_timestamp_index=10,
        is_multilingual=True,
        max_length=32,
        **ends,
    )
    model.save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return folder


def ctc(folder, family="wav2vec2", **settings):
    names = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE"]
    write_json(folder / "vocab.json", {x: n for n, x in enumerate(names)})
    sizes = {"conv_dim": (8, 8), "conv_kernel": (40, 20), "conv_stride": (20, 16)}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    sizes |= SIZES | {"vocab_size": len(names), "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    model = randomised(transformers.AutoModelForCTC.from_config(config))
    logits = model(torch.from_numpy(noise(3) * 8)[None]).logits[0].detach()
    head, spread = model.lm_head, logits.std(0)  # it is scaled so that every token has its turn
    head.weight.data /= spread[:, None]
    head.bias.data = (head.bias.data - logits.mean(0)) / spread
    model.save_pretrained(folder)
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def shared(write, factory):
    """One copy for all tests, so that it is traced once."""
    folder = factory.getbasetemp() / f"shared-{write.__name__}"
    return folder if folder.exists() else write(folder)


def noise(seconds, seed=0):
    """Its loudness changes, so that no two windows are alike."""
    random, count = np.random.default_rng(seed), int(seconds * 16_000)
    loudness = np.repeat(random.uniform(0.01, 0.2, count // 800 + 1), 800)[:count]
    return (random.standard_normal(count) * loudness).astype(np.float32)


def encoded(samples, container="wav", codec="pcm_f32le", rate=16_000):
    """The bytes of a file. The samples have the shape (samples,) or (samples, 2)."""
    file, layout = io.BytesIO(), "mono" if samples.ndim == 1 else "stereo"
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def path_with(folder):
    """A PYTHONPATH under which Python starts by running the folder's sitecustomize.py."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))

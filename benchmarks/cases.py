"""The suite's work: kernels, models and language models, for snell and for each of its peers.

`load` makes the inputs. `start` gives one side's answer, and what to time in each phase. Each side
has a process of its own, so libraries are imported where they are needed.
"""

import gc
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

PROMPT_TOKENS, NEW_TOKENS = 512, 128
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@dataclass
class Case:
    name: str
    tolerance = 1e-4  # of the error's norm, relative to that of the first peer's answer
    calls = 15  # in a turn, of which the best counts
    budget = 10

    def against_roofline(self):
        """The seconds that it allows each phase, and the highest share of it that a kernel has."""
        import snell

        programs = (x for x in gc.get_objects() if type(x) is snell.Program)
        phases = [phase for x in programs for phase in x.explain().phases]
        return {"bounds": {"": sum(x.bound for x in phases)}, "highest": _highest(phases)}


@dataclass
class Matmul(Case):
    shapes: tuple
    group, peers = "matmuls", ("NumPy", "PyTorch")

    @property
    def calls(self):
        return 3 if np.prod(self.shapes[0]) * self.shapes[1][-1] > 5e8 else 15

    def load(self, side, threads):
        self.arrays = normal(*self.shapes)
        if side == "PyTorch":
            self.arrays = list(map(_torch(threads).from_numpy, self.arrays))

    def start(self, side, budget):
        run = _jit(lambda a, b: a @ b, budget) if side == "snell" else lambda a, b: a @ b
        return run(*self.arrays), {"": lambda: run(*self.arrays)}


@dataclass
class Rows(Case):
    """Of a 4,096 by 1,024 matrix, with a scale and a shift for each column."""

    group, peers = "rows", ("Inductor",)

    def load(self, side, threads):
        self.arrays = normal((4096, 1024), 1024, 1024)
        if side != "snell":
            self.arrays = list(map(_torch(threads).from_numpy, self.arrays))

    def start(self, side, budget):
        if side == "snell":
            import snell

            run = _jit(self.function(snell.Tensor), budget)
        else:
            import torch

            run = torch.compile(self.function(torch))
        return run(*self.arrays), {"": lambda: run(*self.arrays)}

    def function(self, library):
        return {
            "Softmax": lambda x, w, b: x.softmax(-1),
            "Layer norm": lambda x, w, b: library.layer_norm(x, x.shape[-1:], w, b),
            "Chain with tanh": lambda x, w, b: ((x * w + b).tanh() * x).sigmoid() + x.relu(),
            "Chain of arithmetic": lambda x, w, b: (x * w + b).relu() * 2 - x,
        }[self.name]


@dataclass
class Model(Case):
    """A model from transformers in f32, on 128 tokens, one image or 30 seconds of sound."""

    source: str  # on the Hub. A name with no owner is an architecture's, and gets random weights
    group, calls, budget = "models", 3, 60
    peers = "eager", "Inductor", "ONNX Runtime", "OpenVINO"

    def load(self, side, threads):
        import transformers

        torch, self.threads = _torch(threads), threads
        torch.manual_seed(0)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if "/" in self.source:
            inner = transformers.AutoModel.from_pretrained(self.source, dtype=torch.float32)
        else:
            config = transformers.AutoConfig.for_model(self.source)
            inner = transformers.AutoModel.from_config(config)
        inner.config.use_cache = False
        examples = {
            "input_ids": torch.randint(100, 1000, (1, 128)),
            "pixel_values": torch.randn(1, 3, 224, 224),
            "input_features": torch.randn(1, 80, 3000),
        }
        given = {inner.main_input_name: examples[inner.main_input_name]}
        if inner.config.is_encoder_decoder:
            given["decoder_input_ids"] = examples["input_ids"][:, :17].clone()

        class Positional(torch.nn.Module):
            def forward(self, *inputs):
                return self.inner(**dict(zip(given, inputs, strict=True)))[0]

        self.net, self.inputs = Positional(), tuple(given.values())
        self.net.inner = inner
        if "/" not in self.source:
            self.fit_norms()
        self.net.eval()

    def fit_norms(self):
        """With the statistics that they start from, a deep net's values would dwindle to zero."""
        for module in self.net.train().modules():
            if hasattr(module, "running_mean"):
                module.momentum = 1.0
        self.net(*self.inputs)

    def start(self, side, budget):
        import torch

        run = self.net
        if side == "ONNX Runtime":
            run = self.session()
        elif side == "OpenVINO":
            run = self.request()
        elif side != "eager":
            own = {"freeze": True, "fallback": False, "budget": budget}
            backend = "eager" if side == "Dynamo" else side.lower()
            run = torch.compile(run, backend=backend, options=own if side == "snell" else None)
        return run(*self.inputs), {"": lambda: run(*self.inputs)}

    def session(self):
        import onnxruntime
        import torch

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        with tempfile.TemporaryDirectory() as folder:
            torch.onnx.export(self.net, self.inputs, f"{folder}/net.onnx", dynamo=False)
            session = onnxruntime.InferenceSession(f"{folder}/net.onnx", options)
        feed = {x.name: y.numpy() for x, y in zip(session.get_inputs(), self.inputs, strict=True)}
        return lambda *_: session.run(None, feed)[0]

    def request(self):
        sys.modules["openvino_telemetry"] = None  # or importing OpenVINO is reported to its makers
        import openvino

        shapes = [list(x.shape) for x in self.inputs]
        model = openvino.convert_model(self.net, example_input=self.inputs, input=shapes)
        # Left alone, it computes in bf16 where the CPU has that.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": self.threads}
        settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_HYPER_THREADING": True}
        request = openvino.compile_model(model, "CPU", settings).create_infer_request()
        feed = [x.numpy() for x in self.inputs]
        return lambda *_: request.infer(feed, share_inputs=True)[0]


@dataclass
class LanguageModel(Case):
    """Each phase starts after `depth` tokens. The answer is the logits after 32 more."""

    quant: str
    depth: int
    group, peers, calls = "language models", ("llama.cpp", "llama.cpp, flash"), 1
    tolerance = 0.1  # each side rounds activations to 8 bits, and near ties go either way

    @property
    def budget(self):
        return 0 if self.depth else 300  # the kernels are the same at any depth

    def load(self, side, threads):
        self.threads = threads
        if side == "snell":
            return
        from peers.llama_file import write

        self.folder = tempfile.TemporaryDirectory()
        write(LANGUAGE_MODEL, self.quant, Path(self.folder.name, "model.gguf"))

    def start(self, side, budget):
        feed = self.ours(budget) if side == "snell" else self.theirs("flash" in side)
        tokens = random.Random(0).choices(range(100, 40_000), k=self.depth + PROMPT_TOKENS)
        fresh = tokens[self.depth :]

        def decode():
            for n, token in enumerate(fresh[:NEW_TOKENS]):
                feed([token], self.depth + n)

        phases = {"prefill": lambda: feed(fresh, self.depth), "decode": decode}
        return np.array(feed(tokens[: self.depth + 32], 0)), phases

    def ours(self, budget):
        import snell.llm
        from snell.llm.graphs import feed, last_logits

        self.model = snell.llm.load(LANGUAGE_MODEL, quant=self.quant, budget=budget)
        program = self.model._engine.program

        def run(tokens, start):
            feed(program, tokens, start)
            return last_logits(program)

        return run

    def theirs(self, flash):
        import llama_cpp

        model = llama_cpp.Llama(
            f"{self.folder.name}/model.gguf",
            n_ctx=self.depth + PROMPT_TOKENS,
            n_threads=self.threads,
            n_threads_batch=self.threads,
            flash_attn=flash,
            verbose=False,
        )

        def feed(tokens, start):
            model.n_tokens = start
            model.eval(tokens)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            return np.ctypeslib.as_array(logits, [model.n_vocab()])

        return feed

    def against_roofline(self):
        (prefill,) = self.model.explain(depth=self.depth, phase="prefill").phases
        (decode,) = self.model.explain(depth=self.depth + NEW_TOKENS // 2, phase="decode").phases
        bounds = {"prefill": prefill.bound, "decode": decode.bound * NEW_TOKENS}
        return {"bounds": bounds, "highest": _highest([prefill, decode])}


def _highest(phases):
    return max(kernel.roofline_share or 0 for x in phases for kernel in x.kernels)


def _torch(threads):
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return torch


def _jit(function, budget):
    import snell

    return snell.jit(function, budget=budget)


def _matmul(*sizes):
    *batch, m, k, n = sizes
    name = "".join(f"{x} of " for x in batch) + f"{m} × {k} × {n}"  # noqa: RUF001
    return Matmul(name, ((*batch, m, k), (*batch, k, n)))


CASES = [
    *(_matmul(n, n, n) for n in (256, 1024, 2048)),
    *(_matmul(*x) for x in ((1, 4096, 4096), (16, 4096, 1024), (4096, 1024, 16))),
    *(_matmul(*x) for x in ((1021, 509, 1031), (127, 8191, 131))),
    *(_matmul(*x) for x in ((64, 128, 64, 128), (512, 24, 24, 24))),
    *map(Rows, ("Softmax", "Layer norm", "Chain with tanh", "Chain of arithmetic")),
    Model("MiniLM", "sentence-transformers/all-MiniLM-L6-v2"),
    Model("BERT", "google-bert/bert-base-uncased"),
    Model("ViT", "google/vit-base-patch16-224"),
    Model("ResNet-50", "microsoft/resnet-50"),
    Model("Whisper-tiny", "openai/whisper-tiny"),
    Model("MobileNetV2", "mobilenet_v2"),
    Model("Swin", "microsoft/swin-tiny-patch4-window7-224"),
    *(
        LanguageModel(f"SmolLM2 {quant}" + f", depth {depth}" * bool(depth), quant, depth)
        for quant in ("q8_0", "q4_0")
        for depth in (0, 2048)
    ),
]

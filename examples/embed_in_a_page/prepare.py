"""Makes a folder with a page that ranks sentences by meaning, in the browser alone.

    python prepare.py out && python -m http.server -b 127.0.0.1 -d out

Needs the `onnx` extra, and npm for the tokenizer.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

MODEL = "Xenova/all-MiniLM-L6-v2"
TOKENIZERS = "@huggingface/tokenizers@0.2"

if __name__ == "__main__":
    folder, npm = Path(sys.argv[1]), shutil.which("npm") or sys.exit("This needs npm.")
    build = sys.executable, "-m", "snell", "build", hf_hub_download(MODEL, "onnx/model.onnx")
    dims = "--dim", "batch_size=1", "--dim", "sequence_length=2..256"
    subprocess.run(
        [*build, "--name", "minilm", "--target", "wasm32", *dims, "-o", folder], check=True
    )
    subprocess.run(
        [npm, "install", "--silent", "--no-save", "--prefix", folder, TOKENIZERS], check=True
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), folder / name)
    shutil.copyfile(Path(__file__).with_name("index.html"), folder / "index.html")

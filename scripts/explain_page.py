"""Searches MobileNetV2, with random weights, and writes the page that the README shows.

python scripts/explain_page.py SECONDS PAGE
"""

import os
import sys
import tempfile
from dataclasses import replace

import torch
import transformers

import snell


def main(budget: str, page: str) -> None:
    net = transformers.AutoModel.from_config(transformers.MobileNetV2Config(return_dict=False))
    graph = snell.from_torch(net.eval(), (torch.randn(1, 3, 224, 224),))
    with tempfile.TemporaryDirectory() as os.environ["SNELL_CACHE_DIR"]:
        report = replace(graph.compile(budget=float(budget)).explain(), title="MobileNetV2")
    report.write_html(page)


if __name__ == "__main__":
    main(*sys.argv[1:])

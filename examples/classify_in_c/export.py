"""Saves ResNet-50 as a program, with its labels. Only this step needs torch and transformers."""

import sys
from pathlib import Path

import torch
from transformers import ConvNextImageProcessorPil, ResNetForImageClassification

import snell

MODEL = "microsoft/resnet-50"


class Classifier(torch.nn.Module):
    """From rows of RGB values between 0 and 255 to a probability for each label."""

    def __init__(self):
        super().__init__()
        self.network = ResNetForImageClassification.from_pretrained(MODEL)
        colours = ConvNextImageProcessorPil.from_pretrained(MODEL)
        self.register_buffer("mean", torch.tensor(colours.image_mean) * 255)
        self.register_buffer("deviation", torch.tensor(colours.image_std) * 255)

    def forward(self, pixels):
        planes = ((pixels - self.mean) / self.deviation).permute(2, 0, 1)
        return self.network(planes[None]).logits[0].softmax(-1)


if __name__ == "__main__":
    folder, model = Path(sys.argv[1]), Classifier().eval()
    folder.mkdir(parents=True, exist_ok=True)
    graph = snell.from_torch(model, torch.zeros(224, 224, 3))
    graph.compile(device="reference").save(folder / "resnet50.snell")
    labels = model.network.config.id2label
    lines = (f"{labels[n]}\n" for n in range(len(labels)))
    (folder / "labels.txt").write_text("".join(lines), encoding="utf-8")

"""Takes the picture of a page that `snell explain --html` wrote, down to its largest kernels.

python scripts/screenshot.py PAGE PICTURE
"""

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

WIDTH, KERNELS, COLOURS = 1280, 8, 256


def main(page_path: str, picture_path: str) -> None:
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": WIDTH, "height": 900}, color_scheme="light")
        page.goto(Path(page_path).resolve().as_uri())
        last = page.locator("details.kernel").nth(KERNELS - 1).bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"]}
        picture = Image.open(io.BytesIO(page.screenshot(full_page=True, clip=clip)))
    picture.convert("RGB").quantize(COLOURS, Image.Quantize.FASTOCTREE).save(
        picture_path, optimize=True
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

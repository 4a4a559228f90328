# `make`, and then `out/classify out photo.jpg`. It needs a C compiler and stb's headers, which
# Debian has as libstb-dev.

PYTHON ?= python3
OUT ?= out

$(OUT)/classify: classify.c $(OUT)/libresnet50.a
	$(CC) -O2 -I$(OUT) $^ -lm -o $@

$(OUT)/libresnet50.a: $(OUT)/resnet50.snell
	$(PYTHON) -m snell build $< --static -o $(OUT)

$(OUT)/resnet50.snell: export.py
	$(PYTHON) export.py $(OUT)

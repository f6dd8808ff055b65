# Each target sets up what it needs in .venv. To use an environment that you have: make demo VENV=/path/to/it
PYTHON ?= python3
VENV ?= .venv
# bin, or on Windows Scripts
BIN := $(VENV)/$(shell $(PYTHON) -c 'import os, sysconfig; print(os.path.basename(sysconfig.get_path("scripts")))')
SEED ?= 0
OUT ?= runs/demo
DTYPE ?= $$($(BIN)/python -c 'from cr3 import launch; print(launch.fastest_dtype())')
DEMO = --model HuggingFaceTB/SmolVLM-500M-Instruct --max-pixels 65536 --lora-rank 16 --dtype $(DTYPE) --mirror \
	--instruction "" --format-warmup 18 --warmup-lr 1e-3 --lr 1e-4 --max-grad-norm 0.1 --steps 42 --batch-size 4 \
	--group-size 64 --max-new-tokens 20 --val-size 24 --eval-every 72 --token-budget 2048
# Has glibc reuse freed memory instead of handing it back, which saves the CPU a page fault for every 4 KB of activations.
KEEP_MEMORY := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000

.PHONY: lesson demo photos test lint

lesson: OUT = runs/lesson
lesson: $(VENV)/.cr3-run
	$(BIN)/python tools/lesson.py --seed $(SEED) --out $(OUT) --overwrite
	@echo "Before the commands of docs/grpo.md, run: source $(BIN)/activate"

demo: $(VENV)/.cr3-run
	@echo "Training SmolVLM on drawn scenes, after a download of up to 1 GB. On 2 cores: a quarter of an hour with bf16, and longer without."
	@echo "Ctrl-C saves, and make demo continues. To start again, delete $(OUT)."
	$(BIN)/python scenes.py $(OUT)/scenes --test 36
	$(KEEP_MEMORY) $(BIN)/python train.py $(DEMO) --data $(OUT)/scenes/triplets.jsonl --seed $(SEED) --out $(OUT) --resume
	@$(BIN)/python tools/report.py $(OUT)

photos: OUT = runs/photos
photos: $(VENV)/.cr3-run
	@test -n "$(COCO)" || { echo "Give make photos COCO=DIR. The README says where to get COCO."; exit 2; }
	@echo "Training and testing SmolVLM-500M on photos: over an hour on 2 cores, after a 2 GB download."
	@echo "Ctrl-C stops, and the same command continues."
	$(KEEP_MEMORY) $(BIN)/python tools/photos.py "$(COCO)" --out "$(OUT)"

test: $(VENV)/.cr3-dev $(VENV)/.cr3-transformers-4
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/.cr3-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cr3 needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.cr3-run: requirements.txt | $(BIN)
	$(BIN)/python -m pip install -r requirements.txt pytest
	touch $@

$(VENV)/.cr3-dev: requirements.txt requirements-dev.txt | $(BIN)
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@

# Exports must load under transformers 4.57 too. The tests put this folder on the path, where it shares our torch.
$(VENV)/.cr3-transformers-4: | $(BIN)
	$(BIN)/python -m pip install --no-deps --no-compile --upgrade --target $(VENV)/transformers-4 \
		transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2
	touch $@

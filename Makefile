PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-slow lint bench gpu-report

demo: $(READY)
	$(BIN)/lit-optim fit --config configs/peptide_quick.yaml

test: $(READY)
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 -m slow --ignore tests/tuning
	$(BIN)/pytest -q -m slow tests/tuning  # it times its trials, so it needs the machine to itself

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.peptide_training
	$(BIN)/python -m benchmarks.peptide_training --same-computation
	$(BIN)/python -m benchmarks.peptide_training --stage last
	$(BIN)/python -m benchmarks.peptide_training --stage last --same-computation
	$(BIN)/python -m benchmarks.peptide_quality
	$(BIN)/python -m benchmarks.batch_size_finder
	$(BIN)/python -m benchmarks.tuner
	$(BIN)/python -m benchmarks.tuned_quality
	$(BIN)/python -m benchmarks.callback_overhead
	$(BIN)/python -m benchmarks.decoding --compile
	$(BIN)/python -m benchmarks.exact_match
	$(BIN)/python -m benchmarks.gpt_training
	$(BIN)/python -m benchmarks.gpt_finetuning
	$(BIN)/python -m benchmarks.gpt_decoding --compile
	$(BIN)/python -m benchmarks.gpt_quality
	$(BIN)/python -m benchmarks.formula_vae
	$(BIN)/python -m benchmarks.formula_quality
	$(BIN)/python -m benchmarks.peptide_noisy
	$(BIN)/python -m benchmarks.latent_prompt
	$(BIN)/python -m benchmarks.latent_quality
	$(BIN)/python -m benchmarks.shipping
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.commands

gpu-report: $(READY)
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.peptide_training
	$(BIN)/python -m benchmarks.callback_overhead
	$(BIN)/python -m benchmarks.decoding --dtype bfloat16 --random-weights --cases 1 16 few-shot
	$(BIN)/python -m benchmarks.exact_match
	$(BIN)/python -m benchmarks.gpt_training --cases 12
	$(BIN)/python -m benchmarks.gpt_decoding --dtype bfloat16 --compile
	$(BIN)/python -m benchmarks.formula_vae --cases on
	$(BIN)/python -m benchmarks.peptide_noisy --cases noisy

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

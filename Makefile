# make book                 execute every chapter, and build the book in _build/html
# make lab                  open working copies of the chapters, kept in lab/, in JupyterLab (FLAGS go to it)
# make test                 lint, unit, integration and stand-in tests, the book, then the book in a browser
# make unit                 test each layer by itself, on tiny random models
# make integration          test whole jobs: the API, commands, faults, a cluster and real models
# make stand-in             run the GPU's tests on a stand-in device, which needs no GPU
# make chapter ONLY="01 03" execute the chapters whose names start so, and rebuild with the others as they were
# make html                 rebuild without executing anything, after a change to a .md page or the theme
# make bench                measure speed and memory, and write the figures into the page on performance
# make bench ONLY="adam"    the same for the benchmarks named; ONLY=long runs those of ten minutes or more
# make tables               write the tables of the README and of that page again, after a stored run changes
# make colab-check          run the committed chapters (or ONLY some) with Colab's versions of the libraries
# make install-check        install the committed package from a wheel and from git, and run a job
# make address URL=...      write the repository's GitHub address into the book, as the publishing workflow does
# make picture              take the README's screenshot of the playground again
# make format               format the code and the chapters

PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/.installed
NODE_MODULES := node_modules/.installed
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Chapters execute in a copy of the book, so that the committed notebooks never hold outputs.
# The copy cannot live under _build, which nbmake skips.
STAGE := build/stage
PLAYGROUND := build/playground
CHAPTERS := $(sort $(wildcard book/*.ipynb))
CHOSEN := $(sort $(wildcard $(ONLY:%=book/%*.ipynb)))

# Tiny models gain nothing from a second thread, so two processes take one each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=worksteal
INTEGRATION := $(addprefix tests/,test_real_models.py test_gpt2.py test_chapter_checks.py test_cuda.py test_cli.py runs api)

.PHONY: book test lint unit integration stand-in browser chapter html lab bench tables colab-check install-check address picture format stage
.NOTPARALLEL:

book: $(VENV) $(NODE_MODULES)
	rm -rf $(STAGE) $(PLAYGROUND)
	$(MAKE) chapter CHOSEN="$(CHAPTERS)"

test: lint unit integration stand-in book browser

lint: $(VENV) $(NODE_MODULES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	node_modules/.bin/biome check --error-on-warnings

unit: $(VENV)
	$(PYTEST) $(INTEGRATION:%=--ignore=%)

integration: $(VENV)
	$(PYTEST) $(INTEGRATION)

# The stand-in is a backend for the whole process, so these tests run apart from all others.
stand-in: $(VENV)
	$(PYTEST) -p stand_in_device tests/test_cuda.py

browser: $(VENV)
	command -v chromium || (apt-get update -qq && apt-get install -y -qq chromium) > /dev/null || true
	$(PYTEST) tests/browser

chapter: $(VENV) stage
	$(if $(CHOSEN),,$(error No chapter chosen. Give the start of its name, as in: make chapter ONLY=01))
	$(BIN)/python scripts/exercises.py $(CHOSEN) $(STAGE)/book
	$(BIN)/pytest --nbmake --overwrite --nbmake-timeout=900 --durations=0 $(CHOSEN:%=$(STAGE)/%)
	$(MAKE) html

html: $(VENV) $(PLAYGROUND)/site/page.js stage $(CHAPTERS:%=$(STAGE)/%)
	rm -rf _build/html _build/.doctrees
	cp -R $(PLAYGROUND)/site $(STAGE)/book/_static/playground
	$(BIN)/jupyter-book build $(STAGE) --path-output . -W -n --keep-going --all
	$(BIN)/python scripts/notebooks.py downloads _build/html/_sources/book

lab: $(VENV)
	$(BIN)/python scripts/notebooks.py lab lab
	$(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/lab/intro.ipynb \
		--LabApp.app_settings_dir=scripts/lab_settings $(FLAGS)

# The figures are written even if a benchmark misses its bound. A long one must not be taken for a hung test.
bench: $(VENV)
	$(BIN)/pytest tests/benchmarks -s -o faulthandler_timeout=0 -k "$(if $(ONLY),$(subst $() ,$() or ,$(strip $(ONLY))),not long)"; \
		status=$$?; $(BIN)/python scripts/tables.py && exit $$status

tables: $(VENV)
	$(BIN)/python scripts/tables.py

colab-check:
	$(PYTHON) -m venv --clear build/colab
	build/colab/bin/pip install --quiet -r scripts/colab.txt nbclient
	PATH="$(CURDIR)/build/colab/bin:$$PATH" python scripts/colab_check.py $(or $(CHOSEN),$(CHAPTERS))

install-check:
	PYTHON=$(PYTHON) scripts/install_check.sh

address:
	$(PYTHON) scripts/address.py "$(URL)"

picture: html
	$(BIN)/python -m playground.picture

format: $(VENV) $(NODE_MODULES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	node_modules/.bin/biome check --write

stage:
	rm -rf $(STAGE)/book/*/
	mkdir -p $(STAGE)/book
	cp -R $(filter-out $(CHAPTERS),$(wildcard book/*)) $(STAGE)/book/
	ln -sfn ../../data $(STAGE)/data
	mkdir -p $(STAGE)/optablate_lite && cp optablate_lite/minimal.py $(STAGE)/optablate_lite/
	cp _toc.yml $(STAGE)/
	sed 's/execute_notebooks: force/execute_notebooks: "off"/' _config.yml > $(STAGE)/_config.yml

# A chapter that has never been executed is shown without outputs.
$(STAGE)/book/%.ipynb: | stage
	cp book/$*.ipynb $@

# The playground's stored examples take a minute, so only these files or `make book` compute them again.
$(PLAYGROUND)/stored.json: playground/examples.py playground/outcomes.py \
		data/results/table1/constants.safetensors data/results/lenses/gpt2/lenses.safetensors | $(VENV)
	$(BIN)/python -m playground.examples

$(PLAYGROUND)/site/page.js: $(PLAYGROUND)/stored.json $(wildcard playground/*.py playground/web/*) \
		optablate_lite/viz/style.py $(NODE_MODULES)
	$(BIN)/python -m playground.build

$(NODE_MODULES): package.json package-lock.json
	@command -v npm > /dev/null || { echo "The book needs Node.js 20 or later, with npm." >&2; exit 1; }
	npm ci --no-audit --no-fund
	touch $@

$(VENV): requirements.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

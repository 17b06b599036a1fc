# Copy this to .github/workflows/. It expects sophia-eval as a submodule at ./sophia-eval, and a record at ./baseline.
name: Steering
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: sophia-eval/pyproject.toml
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ env.MODEL }}
      - name: Install, with the CPU build of torch
        run: |
          pip install --constraint sophia-eval/constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
          pip install ./sophia-eval
      - name: Run
        run: sophia-eval run --model "$MODEL" --dataset starter --recipe finish --limit 32 --out run
      - name: Check
        shell: bash # which fails when the first command of a pipe does
        run: sophia-eval check run --baseline baseline --junit check.xml | tee -a "$GITHUB_STEP_SUMMARY"

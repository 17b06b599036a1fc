import io
import os
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models only lose by threads
if not os.environ.get("SOPHIA_TEST_GPU"):  # scripts/test-gpu sets it. All other runs mean the CPU, on any machine
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


@pytest.fixture(scope="session")
def data_dir():
    """Local copies of the benchmarks and real traces, which the repository does not carry."""
    folder = os.environ.get("SOPHIA_DATA_DIR")
    if not folder or not (Path(folder) / "traces").is_dir():
        pytest.skip("SOPHIA_DATA_DIR does not name the benchmarks and real traces")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def cli():
    """Runs `sophia-eval` in this process, and returns its exit code, output and last line of errors."""
    from sophia_eval.cli import main

    def run(*arguments):
        out, errors = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
        with redirect_stdout(out), redirect_stderr(errors):
            code = main([str(argument) for argument in arguments])
        return SimpleNamespace(
            code=code, out=out.buffer.getvalue().decode(), error=errors.getvalue().rstrip().rpartition("\n")[2]
        )

    return run


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory, cli):
    """A tiny model taken through collect, build and run, with the arguments of each."""
    import tiny

    root = tmp_path_factory.mktemp("pipeline")
    model, embedder = tiny.save(tiny.model(), root / "model"), tiny.save(tiny.model(seed=1), root / "embedder")
    made = SimpleNamespace(model=model, embedder=embedder, traces=root / "traces", bank=root / "bank", run=root / "run")
    made.collect = ["collect", "--model", model, "--dataset", "starter", "--limit", 30, "--max-tokens", 100]
    made.build = ["--model", model, "--embedder", embedder, "--states", 3, "--prefixes", 3, "--alpha", 0.05]
    made.build += ["--threshold", 0.2]
    made.evaluate = ["run", "--model", model, "--embedder", embedder, "--bank", made.bank, "--dataset", "starter"]
    made.evaluate += ["--limit", 6, "--alpha", 0.3]
    made.arguments = {"pretrained": model, "embedder": embedder, "bank": str(made.bank), "alpha": 0.3}
    for arguments, out in (
        (made.collect, made.traces),
        (["build", made.traces, *made.build], made.bank),
        (made.evaluate, made.run),
    ):
        result = cli(*arguments, "--out", out)
        assert result.code == 0, result.error
    return made

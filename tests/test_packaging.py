import subprocess
import sys
import zipfile
from pathlib import Path


def test_the_wheel_carries_tasks_bank_and_hook_and_no_stray_top_level_name(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        entry_points = wheel.read(next(name for name in names if name.endswith("entry_points.txt"))).decode()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {
        "sophia_eval",
        "sophia_eval_data",
        "sophia_eval.pth",
    }
    assert names >= {
        "sophia_eval/bank/store.py",
        "sophia_eval/report/templates/viewer.js",
        "sophia_eval_data/tasks/_answers.yaml.inc",
        "sophia_eval_data/bank/SmolLM2-135M-Instruct/starter/vectors.safetensors",
    }
    assert "[lm_eval.models]\nsophia = sophia_eval.harness.model:SophiaLM" in entry_points

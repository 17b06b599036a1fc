"""LogiQA is read from its authors' files."""

import functools
import http.server
import threading

from sophia_eval.problems import logiqa
from sophia_eval.problems.benchmark import find_benchmark

RECORDS = """
b
Four valves feed a boiler.
Which opens first?
A.20-year-old valve
C.The third
B? The second
D The last

c
Two towns trade.
Which is so?
A.A town grows.
Most towns shrink.
A small town trades.
d.None."""


def test_labels_are_stripped_only_where_they_stand_and_decide_the_order(tmp_path, monkeypatch):
    (tmp_path / "Test.txt").write_text(RECORDS)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(logiqa, "_REPOSITORY", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *names: tmp_path / "cache")
        monkeypatch.delenv("SOPHIA_DATA_DIR", raising=False)
        first, second = find_benchmark("logiqa").problems("test")
        server.shutdown()
    assert first.question.splitlines()[2:] == ["A) 20-year-old valve", "B) The second", "C) The third", "D) The last"]
    assert second.question.splitlines()[2:] == [
        "A) A town grows.",
        "B) Most towns shrink.",
        "C) A small town trades.",
        "D) None.",
    ]
    assert (first.gold, second.gold) == ("B", "C")
    assert find_benchmark("logiqa").problems("test") == [first, second]  # from the cache


def test_a_local_copy_of_those_files_is_preferred(data_dir):
    problems = find_benchmark("logiqa").problems("test", data_dir)
    assert len(problems) == 651
    assert "A) When the land" in problems[524].question

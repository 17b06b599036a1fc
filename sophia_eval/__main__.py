"""`python -m sophia_eval`, which is what `accelerate launch -m` needs."""

from sophia_eval.cli import main

raise SystemExit(main())

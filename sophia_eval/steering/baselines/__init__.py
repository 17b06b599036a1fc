"""What a sceptic would try instead of steering. Each is a `Method` in a file of its own."""

from sophia_eval.method import Method
from sophia_eval.steering.baselines.brief import Brief
from sophia_eval.steering.baselines.budget import Budget
from sophia_eval.steering.baselines.concise import Concise
from sophia_eval.steering.baselines.deer import Deer
from sophia_eval.steering.baselines.nothink import NoThink
from sophia_eval.steering.baselines.nowait import NoWait
from sophia_eval.steering.baselines.penalty import Penalty
from sophia_eval.steering.baselines.sampling import Sampled

BASELINES: dict[str, type[Method]] = {
    kind.name: kind for kind in (Method, NoThink, Concise, Penalty, Sampled, NoWait, Deer, Budget, Brief)
}

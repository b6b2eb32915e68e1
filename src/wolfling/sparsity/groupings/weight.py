"""Single weights. Their scores are never stored: each pass works them out again."""

from dataclasses import dataclass

from wolfling import ops
from wolfling.engine import shards
from wolfling.engine.bucket import Arguments, Mask, Outputs
from wolfling.engine.entry import StepTensors
from wolfling.engine.plan import Plan
from wolfling.methods.base import Phase
from wolfling.methods.spec import StepSpec
from wolfling.ops import Value, where
from wolfling.ops.barriers import count_and_list
from wolfling.rules.base import Options, State
from wolfling.sparsity.groupings.base import Grouping, Pools, Thresholds
from wolfling.sparsity.groupings.threshold import ThresholdSearch
from wolfling.sparsity.straight_through import StraightThrough, score, track, write_kept


def sample_scores(spec: StepSpec, s: State, o: Options) -> dict[str, Value]:
    """List some scores, always at the same indices."""
    return {"found": ops.sample(score(spec, s, s["weight"] + s["owed"]), s.argument("span"))}


def count_scores(spec: StepSpec, s: State, o: Options) -> dict[str, Value]:
    """Count the scores above a range and those inside it, and list the latter."""
    scores = score(spec, s, s["weight"] + s["owed"])
    return count_and_list(scores, s.argument("low"), s.argument("high"))


def keep_weights(spec: StepSpec, s: State, o: Options) -> dict[str, Value]:
    """Keep what scores above the threshold, or at it before the index `ties`."""
    z = s["weight"] + s["owed"]
    scores = score(spec, s, z)
    # The bits of a score rise with it, so one more than the threshold's makes a tie lose.
    least = ops.to_bits(s.argument("threshold"))
    least = where(s.index < ops.to_count(s.argument("ties")), least, least + 1)
    return write_kept(spec, s, o, z, scores, is_removed=ops.to_bits(scores) < least)


@dataclass(frozen=True)
class SparseWeights(StraightThrough):
    """The method of `Sparsity(by="weight")`."""

    @property
    def later_phases(self) -> tuple[Phase, ...]:
        return sample_scores, count_scores, keep_weights, track


class Weights(Grouping):
    def __init__(self) -> None:
        self._search = ThresholdSearch(sample_scores, count_scores)

    def count(self, tensors: StepTensors, position: int) -> int:
        return tensors.params[position].numel()

    def count_nonzero(self, tensors: StepTensors, position: int) -> int:
        return int(shards.gather(tensors.params[position]).count_nonzero())

    def select(self, plan: Plan, tensors: StepTensors, among: Mask, pools: Pools) -> Thresholds:
        return self._search.run(plan, tensors, among, pools)

    def write(self, plan: Plan, tensors: StepTensors, among: Mask, arguments: Arguments) -> Outputs:
        sums = plan.run(keep_weights, tensors, among, arguments)
        return {name: plan.add_over_shards(values) for name, values in sums.items()}

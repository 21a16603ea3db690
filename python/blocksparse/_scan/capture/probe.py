"""Records the first steps of a scan, and finds the one from which on all steps are alike."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_private as private
from ..errors import Astray, Declined
from ..plain import PlainLoop
from ..problem import Problem
from ..step import FlatStep, memory_orders
from ..torch_private import Operator
from ..trees import Leaves
from .backward_memory import check_backward_memory
from .effects import states_of
from .operators import Rules
from .reach import Search
from .recording import Recording, check_tensor, put
from .state import Changes, Snapshot, describe
from .threads import Witness, has_other_threads
from .trace import Stream

# The first step may differ from the second. The next few may differ while gradients and strides spread over the carry.
_MOST_RECORDED_STEPS = 6
_RESEEDING = frozenset(("manual_seed", "seed", "set_state", "set_rng_state", "fork_rng"))


def check_setting(inputs: Leaves) -> None:
    if (cause := private.why_watched()) is not None:
        raise Declined(cause)
    device = inputs[0].device if inputs else None
    for tensor in inputs:
        check_tensor(tensor, "a leaf of init, xs or args", device)


def roots_of(problem: Problem) -> dict[str, object]:
    step = problem.user_step
    numbers = {"the numbers in carry": step.carry.others} if step.carry.others else {}
    return problem.roots | numbers | ({"args": step.args.others} if step.args and step.args.others else {})


class Capture(NamedTuple):
    """The recordings that stand for a scan from step `start` on."""

    start: int
    # Of that step.
    first: Recording
    # Of the last step that was really run. The tensors that it changed in place still hold its results.
    last: Recording
    typical: Recording
    # Of the generators before step `start`. `None` if other threads use them, and they must not be turned back.
    generator_states: list[Tensor] | None


def _obstacle(recording: Recording) -> str | None:
    if recording.changes.others:
        return describe(recording.changes.others)
    try:
        recording.check()
    except Declined as refusal:
        return str(refusal)
    return None if recording.has_whole_start else "the step changes a tensor in place that needs a gradient"


class Probe:
    """The steps that it records are the loop's real ones, so the loop can go on from there at any refusal."""

    def __init__(self, loop: PlainLoop, rules: Callable[[Operator], Rules]) -> None:
        self.loop, self._rules = loop, rules
        self._roots = roots_of(loop.problem)
        self.snapshot = self._first_snapshot = Snapshot.around(self._roots)
        self._recordings: list[Recording] = []
        self._first_state = torch.default_generator.get_state()

    def watch(self, step: FlatStep, inputs: tuple[Leaves, Leaves, Leaves]) -> Recording:
        """Run a step that counts."""
        modules = len(sys.modules)
        recording, is_current = self._record(step, inputs)
        self._recordings.append(recording)
        # What a step imports brings more within its reach. NumPy loads its random numbers at their first use.
        if len(sys.modules) != modules:
            self.snapshot = Snapshot.around(self._roots)
        elif not is_current:
            self.snapshot = self.snapshot.after_swaps() or Snapshot.around(self._roots)
        return recording

    def watch_effects(self, work: Callable[[], object]) -> None:
        """Run something else that `undo` is to take back."""

        def step(*_: object) -> tuple[Leaves, Leaves]:
            work()
            return [], []

        self.watch(step, ([], [], []))

    def _record(self, step: FlatStep, inputs: tuple[Leaves, Leaves, Leaves]) -> tuple[Recording, bool]:
        # Watching takes time, and a change in the first step is no obstacle whoever made it.
        witness = Witness() if self._recordings and has_other_threads() else None
        with witness or nullcontext():
            recording = Recording(step, inputs, self._rules, is_first=not self._recordings)
        is_current = self.snapshot.is_current()
        recording.close(Changes([], []) if is_current else self._changes(witness))
        return recording, is_current

    def _changes(self, witness: Witness | None) -> Changes:
        changes = self.snapshot.changes()
        if witness is not None and changes.others:
            return changes._replace(others=witness.blamed(changes.others, self._roots))
        return changes

    @property
    def has_set_up(self) -> bool:
        """Whether any step has changed a Python object."""
        return any(any(recording.changes) for recording in self._recordings)

    @property
    def reruns_differently(self) -> bool:
        return any(recording.recorder.reruns_differently for recording in self._recordings)

    @property
    def changes_what_it_replaces(self) -> bool:
        """Whether the step writes to a tensor and then puts another in its place, which an engine cannot repeat."""
        last = self._recordings[-1]
        return any(
            each.slot in last.recorder.overwritten and each.next is not each.slot for each in last.hidden
        )

    def mentions(self, name: str) -> bool:
        """Whether any code that the step can reach does."""
        return self.snapshot.search is None or name in self.snapshot.search.names

    def next_step(self) -> Recording:
        loop = self.loop
        recording = self.watch(loop.problem.step, (loop.carry, loop.peel_slice(), loop.problem.args))
        loop.accept(recording.new_carry, recording.y)
        if recording.recorder.why_astray is not None:
            raise Astray(recording.recorder.why_astray)
        return recording

    def _rehearse(self, like: Recording, needs_grad: list[bool]) -> Recording:
        """That step again, with these carries needing gradients. It does not count, and is undone."""
        carry = [
            leaf.detach().clone().requires_grad_(flag)
            for leaf, flag in zip(like.carry, needs_grad, strict=False)
        ]
        before, pairs = self.snapshot, zip(like.hidden, needs_grad[len(carry) :], strict=True)
        replaced = [
            (each.homes, each.homes[0].get(), flag) for each, flag in pairs if each.next is not each.slot
        ]
        try:
            for homes, value, flag in replaced:
                put(homes, value.detach().requires_grad_(flag).clone())
            self.snapshot = Snapshot.around(self._roots) if replaced else before
            recording, _ = self._record(self.loop.problem.step, (carry, like.x, self.loop.problem.args))
            recording.recorder.undo(
                spared=[each.slot for each in recording.hidden if each.next is not each.slot]
            )
            self.snapshot.restore([recording.changes])
        finally:
            self.snapshot = before
            for homes, value, _ in replaced:
                put(homes, value)
        return recording

    def _draws_follow_on(self, earlier: Recording, later: Recording) -> bool:
        """Whether nothing but the recorded draws moved the generators. Other threads may, but a reseeding step not."""
        states: dict[Stream, Tensor] = {}
        draws = earlier.recorder.draws + later.recorder.draws
        for stream, before, after in draws:
            if stream in states and not torch.equal(states[stream], before):
                # Another thread's draws never bring a state back.
                seen = [*(draw.before for draw in draws), *states_of(later.recorder.generators)]
                is_new = sum(torch.equal(each, before) for each in seen) == 1
                if is_new and has_other_threads() and not Search(self._roots).names & _RESEEDING:
                    return False
                raise Declined("the step sets the state of a generator of random numbers")
            states[stream] = after
        return True

    def draws_plainly(self, first: Recording) -> bool:
        """Whether the first step shows by itself that only its draws move a generator, if it has any."""
        recorder, search = first.recorder, self.snapshot.search
        if not recorder.draws:
            return True
        # A step that sets the generator to the state that it is in leaves no sign but in its code.
        if search is None or search.is_cut or search.names & _RESEEDING:
            return False
        if list(map(private.generator_id, recorder.generators)) != [
            private.generator_id(torch.default_generator)
        ]:
            return False
        left = [self._first_state, *(draw.after for draw in recorder.draws)]
        found = [*(draw.before for draw in recorder.draws), torch.default_generator.get_state()]
        return all(map(torch.equal, left, found))

    def capture(self, earlier: Recording) -> Capture | None:
        """Goes on from the recording of the first step. `None` if that turns out to be all there is to run."""
        start = 0
        while True:
            obstacle = _obstacle(earlier)
            # The first step may only make a tensor, and the first carries may be parts of one that it writes to.
            may_be_set_up = (start == 0 and any(earlier.changes)) or (
                start < 2 and not earlier.has_whole_start
            )
            if obstacle is not None and not may_be_set_up:
                raise Declined(obstacle)
            if self.loop.is_finished and obstacle is not None:
                return None
            is_rehearsal = self.loop.is_finished
            later = self._rehearse(earlier, earlier.carries_need_grad()) if is_rehearsal else self.next_step()
            cause = _obstacle(later)
            if cause is not None and (is_rehearsal or start or later.has_whole_start):
                raise Declined(cause)
            difference = obstacle or cause or earlier.difference(later)
            if difference is None:
                break
            # `matmul` picks its operators by which operands need gradients, and `reshape` by their strides.
            may_settle = (
                start == 0
                or may_be_set_up
                or earlier.carries_need_grad() != later.carries_need_grad()
                or memory_orders(earlier.starts()) != memory_orders(later.starts())
            )
            may_fill_cache = start == 0 and private.caches_parametrizations()
            if is_rehearsal and (may_be_set_up or may_fill_cache or earlier.recorder.follows_layouts):
                return None
            if is_rehearsal or not may_settle or start + 2 == _MOST_RECORDED_STEPS:
                raise Declined(f"the first steps {difference}")
            earlier, start = later, start + 1
        follows_on = self._draws_follow_on(earlier, later)
        states = earlier.recorder.first_states() if follows_on else None
        return Capture(
            start, earlier, earlier if is_rehearsal else later, self._typical(earlier, later), states
        )

    def _typical(self, first: Recording, recording: Recording) -> Recording:
        """One whose carries need gradients wherever they do at any step, with its backward."""
        count = len(first.carries_need_grad())
        if not torch.is_grad_enabled():
            turns_on = any(call.grad_enabled for call in recording.recorder.calls)
            if turns_on and any(leaf.requires_grad for leaf in recording.new_carry):
                raise Declined("the step turns gradients on inside no_grad")
            return recording
        needs_grad = first.carries_need_grad()
        while True:
            ends = zip(
                needs_grad, recording.carries_need_grad(), recording.results_need_grad()[:count], strict=True
            )
            needs_grad = [any(each) for each in ends]
            if needs_grad == recording.carries_need_grad():
                break
            earlier, recording = recording, self._rehearse(recording, needs_grad)
            cause = _obstacle(recording)
            if cause or not recording.has_homes_of(earlier):
                raise Declined(cause or "the steps differ in which tensors need gradients")
            # A rehearsal cannot make the user's own tensor need a gradient.
            if recording.carries_need_grad() != needs_grad:
                raise Declined(
                    "a tensor that the step changes in place needs a gradient only after the first steps"
                )
        if any(recording.results_need_grad()):
            self._record_backward(recording)
            check_backward_memory(recording)
        return recording

    def _record_backward(self, recording: Recording) -> None:
        # Only a custom Function runs the user's code there.
        if not recording.custom_functions():
            return recording.record_backward()
        witness = Witness() if has_other_threads() else None
        self.snapshot = self.snapshot if self.snapshot.is_current() else Snapshot.around(self._roots)
        with witness or nullcontext():
            recording.record_backward()
        if not self.snapshot.is_current() and any(changes := self._changes(witness)):
            self.snapshot.restore([changes])
            cause = describe(changes.others) if changes.others else "the step assigns a tensor"
            raise Declined(f"in the backward, {cause}")

    def _is_first_doubtful(self) -> bool:
        """What changed during the first step alone may be another thread's work."""
        return len(self._recordings) > 1 and has_other_threads()

    def can_undo(self) -> bool:
        """Whether `undo` leaves nothing of the steps that were run."""
        if any(each.recorder.may_have_unseen_effects for each in self._recordings):
            return False
        changes = [each.changes for each in self._recordings]
        return self._first_snapshot.can_restore(changes) and not (
            self._is_first_doubtful() and changes[0].others
        )

    def undo(self) -> None:
        """Take back the steps that were run, as far as can be done."""
        # The first values of a lazy module's parameters stay.
        for recording in reversed(self._recordings[bool(self._first_snapshot.made_modules()) :]):
            recording.recorder.undo()
        self._first_snapshot.restore([each.changes for each in self._recordings[self._is_first_doubtful() :]])

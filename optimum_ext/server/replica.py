"""One copy of the model, stepping through the jobs that it is given."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from .._progress import logger
from ..api.handoff import Handoff
from ..api.model import NeuronModelForCausalLM
from ..engine.request import Request
from ..engine.sampling_params import SamplingParams
from ..errors import InputError, OptimumExtError, StepError
from .jobs import Accepted, Ended, Job, Order, Report, Update
from .prefill_node import PrefillNode
from .refusals import Refusal
from .task import Task
from .vocabulary import Vocabulary

_IDLE_SECONDS = 0.25  # between looks at whether the ranks live
_GRAMMAR_STACK_BYTES = 256 << 20  # far more than the deepest schema that is admitted takes


class Replica:
    """`run` belongs on the thread that loaded the model, which has its device and its pool of threads."""

    def __init__(self, model: NeuronModelForCausalLM, vocabulary: Vocabulary, node: PrefillNode | None) -> None:
        self._model, self._core, self._vocabulary, self._node = model, model.engine.core, vocabulary, node
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._tasks: dict[int, Task] = {}
        self._owners: dict[Request, Task] = {}  # of what is in the engine
        self._moved: dict[Request, None] = {}
        self._updates: list[tuple[int, Update]] = []
        self._unsent: dict[int, Task] = {}  # to the prefill node
        self._fetching, self._prefills = set[int](), [0, 0]
        self._probe: Request | None = None
        self._expected: set[int] = set()  # orders that are being prepared, and haven't been dropped
        self._with_grammars: SimpleQueue[tuple[int, Job]] = SimpleQueue()
        usual = threading.stack_size(_GRAMMAR_STACK_BYTES)
        threading.Thread(target=self._compile_grammars, name="grammars", daemon=True).start()
        threading.stack_size(usual)

    def receive(self, order: Order) -> None:
        """From one other thread. A grammar may take seconds to compile, and waits only for other grammars."""
        if order.job is None:
            self._expected.discard(order.number)
            self._inbox.put(partial(self._drop, order.number))
            return
        self._expected.add(order.number)
        if order.job.grammar:
            self._with_grammars.put((order.number, order.job))
        else:
            self._prepare(order.number, order.job)

    def _compile_grammars(self) -> None:
        while True:
            self._prepare(*self._with_grammars.get())

    def _prepare(self, number: int, job: Job) -> None:
        try:
            if number in self._expected:
                self._inbox.put(partial(self._accept, Task(number, job, self._model, self._vocabulary)))
        except Exception as error:
            self._expected.discard(number)
            ended = number, Ended(_plain(error))
            self._inbox.put(lambda: self._updates.append(ended))

    def stop(self) -> None:
        self._inbox.put(None)

    def report(self) -> Report:
        updates, self._updates = self._updates, []
        return Report(self._core.stats, updates, len(self._core.admitted), (self._prefills[0], self._prefills[1]))

    def run(self, send: Callable[[Report], None]) -> None:
        """Until it is stopped, or the model is dead."""
        last = self.report()
        try:
            while self._read_inbox():
                if failure := self._model.loaded_model().failure():
                    raise failure
                self._fetch()
                if self._updates:
                    send(self.report())
                if self._owners or self._probe:
                    self._step()
                if (report := self.report()).updates or vars(report) != vars(last) | {"updates": []}:
                    send(last := report)
        except Exception as error:
            self._model.close()
            send(Report(last.stats, prefills=last.prefills, death=str(_plain(error))))

    def _read_inbox(self) -> bool:
        waits = not (self._owners or self._probe)
        with suppress(Empty):
            while (do := self._inbox.get(waits, _IDLE_SECONDS)) is not None:
                do()
                waits = False
            return False
        return True

    def _accept(self, task: Task) -> None:
        try:
            self._expected.remove(task.number)
        except KeyError:
            return
        self._tasks[task.number] = task
        try:
            self._core.fit(task.requests)
        except InputError as error:
            self._end(task, Refusal(str(error), "max_tokens", code="context_length_exceeded"))
            return
        self._updates.append((task.number, Accepted()))
        if task.scoring:
            self._add(task, [task.scoring])
        elif self._node and task.choices:
            self._unsent[task.number] = task
        else:
            self._generate(task)

    def _generate(self, task: Task) -> None:
        self._add(task, list(task.choices))
        if not task.choices:
            self._end(task)

    def _add(self, task: Task, requests: list[Request]) -> None:
        self._core.add(requests)
        for request in requests:
            request.on_change, self._owners[request] = self._moved.setdefault, task

    def _fetch(self) -> None:
        """Only a batch ahead of the engine, since KV that waits takes memory."""
        if self._unsent:
            waiting = {task.number for request, task in self._owners.items() if request.received is not None}
            room = self._core.limits.max_batch_size - len(waiting) - len(self._fetching)
            for number in list(self._unsent)[: max(0, room)]:
                self._fetching.add(number)
                threading.Thread(target=self._ask_node, args=(self._unsent.pop(number),), daemon=True).start()

    def _ask_node(self, task: Task) -> None:
        assert self._node is not None
        self._inbox.put(partial(self._take_over, task, self._node.fetch(self._model, task.job)))

    def _take_over(self, task: Task, handoff: Handoff | None) -> None:
        self._fetching.remove(task.number)
        self._prefills[handoff is None] += 1
        if task.number in self._tasks:
            self._generate(task)
            if handoff:
                task.continue_from(handoff)
                for request in task.requests:
                    self._advance(request)

    def _step(self) -> None:
        self._core.step()
        steered = [own for own in self._core.admitted if own.logits is not None or own.chunk_logits]
        for request in dict.fromkeys([*self._moved, *steered]):
            self._advance(request)
        self._moved.clear()
        if self._probe and self._probe.finish_reason:
            if self._probe.error:
                raise self._probe.error
            self._probe = None

    def _advance(self, request: Request) -> None:
        if (task := self._owners.get(request)) is None:
            return
        was_scoring = request is task.scoring
        try:
            self._updates += [(task.number, update) for update in task.advance(request)]
        except Exception as error:
            self._end(task, _plain(error))
            return
        if request is not task.scoring and request not in task.choices:
            del self._owners[request]
            if was_scoring:
                self._generate(task)
            elif not task.choices:
                self._end(task)

    def _end(self, task: Task, error: Exception | None = None) -> None:
        self._drop(task.number)
        self._updates.append((task.number, Ended(error)))
        if isinstance(error, StepError):
            logger.error("error: a request failed: %s", error)
            if self._probe is None:  # if the plainest of requests fails too, the fault is the model's
                self._probe = self._core.create([0], SamplingParams(max_tokens=1, temperature=0))
                self._core.add([self._probe])

    def _drop(self, number: int) -> None:
        self._unsent.pop(number, None)
        for request in self._tasks.pop(number).requests if number in self._tasks else ():
            self._owners.pop(request, None)
            self._core.remove(request)


def _plain(error: Exception) -> Exception:
    """With no traceback, which would keep tensors alive, and fit to send to another process."""
    if isinstance(error, Refusal):
        return Refusal(*error.args)
    return StepError(str(error) if isinstance(error, OptimumExtError) else repr(error))

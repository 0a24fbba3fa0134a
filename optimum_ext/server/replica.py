"""One copy of the model, stepping through the jobs that the front end submits."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from msgspec.structs import replace

from .._progress import logger
from ..distributed.protocol import Message, Stop, portable_error
from ..engine.request import Request
from ..engine.sampling_params import SamplingParams
from ..errors import InputError
from .errors import ApiError
from .handoff import Handoff, PrefillNode
from .jobs import RunningJob, RunningTexts
from .protocol import Abort, Accepted, Finished, Ready, Report, Submit, Update

_IDLE_SECONDS = 0.25  # between an idle replica's checks that its ranks are alive

AnyJob = RunningJob | RunningTexts


class Replica:
    """Steps the engine in `run`, which belongs on the thread that loaded the model and so has its device."""

    def __init__(
        self, model: Any, system: list[Any], node: PrefillNode | None, adapters: Mapping[str, str | None] = {}
    ) -> None:
        """`model` is a NeuronModelForCausalLM, or one of the classes that generate nothing."""
        self._model, self._core, self._node = model, model.core, node
        self._make_job = RunningJob if model.can_generate() else RunningTexts
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()  # work for the thread of `run`
        self._preparing: set[int] = set()  # jobs that have been submitted, but neither accepted nor aborted
        self._jobs: dict[int, AnyJob] = {}
        self._owners: dict[Request, AnyJob] = {}  # of the requests in the engine
        self._changed: dict[Request, None] = {}  # an ordered set of those that the last step changed
        self._updates: list[tuple[int, Update]] = []  # for the next report
        self._awaiting_prefill: dict[int, AnyJob] = {}  # and not yet sent to the prefill node
        self._fetching, self._remote_prefills, self._fallback_prefills = 0, 0, 0
        self._probe: Request | None = None  # a one-token request that tests the model after a failure
        # Jobs are prepared off the engine's thread. A grammar may take seconds, and holds up only other grammars.
        self._plain_jobs, self._grammar_jobs = SimpleQueue[Submit](), SimpleQueue[Submit]()
        for name, queue in ("jobs", self._plain_jobs), ("grammars", self._grammar_jobs):
            threading.Thread(target=self._prepare, args=(queue,), name=name, daemon=True).start()
        self.ready = Ready(self._core.limits, system, self._report(), dict(adapters))

    def send(self, message: Message) -> None:
        """Give the replica a Submit, an Abort or a Stop, from another thread and without waiting."""
        match message:
            case Submit(job_id, job):
                self._preparing.add(job_id)
                (self._grammar_jobs if job.grammar else self._plain_jobs).put(message)
            case Abort(job_id):
                self._preparing.discard(job_id)
                self._inbox.put(partial(self._drop, job_id))
            case Stop():
                self._inbox.put(None)

    def run(self, on_report: Callable[[Report], object]) -> None:
        """Serve until a Stop arrives, or the model is dead."""
        last = self._report()
        try:
            while self._drain_inbox():
                if failure := self._model.loaded_model().failure():
                    raise failure
                self._start_remote_prefills()
                if self._updates:  # such as Accepted, which shouldn't wait for a long step
                    on_report(self._report())
                if self._owners or self._probe:
                    self._step()
                if (report := self._report()) != last:
                    last = replace(report, updates=[])
                    on_report(report)
        except Exception as error:
            self._model.close()
            on_report(replace(last, running=0, death=str(portable_error(error))))

    def _report(self) -> Report:
        updates, self._updates = self._updates, []
        running = len(self._core.admitted)
        return Report(self._core.stats, updates, running, self._remote_prefills, self._fallback_prefills)

    def _prepare(self, queue: SimpleQueue[Submit]) -> None:
        while True:
            submit = queue.get()
            try:
                if submit.job_id in self._preparing:
                    self._inbox.put(partial(self._accept, self._make_job(submit, self._model)))
            except Exception as error:
                self._preparing.discard(submit.job_id)
                self._inbox.put(partial(self._post, submit.job_id, Finished.failed(error)))

    def _post(self, job_id: int, update: Update) -> None:
        self._updates.append((job_id, update))

    def _drain_inbox(self) -> bool:
        """Do the queued work, and wait briefly for some if the engine is idle. Returns False after a Stop."""
        block = not (self._owners or self._probe)
        with suppress(Empty):
            while (work := self._inbox.get(block, _IDLE_SECONDS)) is not None:
                work()
                block = False
            return False
        return True

    def _accept(self, job: AnyJob) -> None:
        try:
            self._preparing.remove(job.id)
        except KeyError:  # it was aborted meanwhile
            return
        self._jobs[job.id] = job
        try:
            self._core.fit(job.requests)
        except InputError as error:
            self._finish(job, ApiError(str(error), "max_tokens", code="context_length_exceeded"))
            return
        self._post(job.id, Accepted())
        if job.scoring:
            self._add(job, [job.scoring])
        elif self._node and job.choices and not job.spec.images:  # a prefill node is sent only tokens
            self._awaiting_prefill[job.id] = job
        else:
            self._generate(job)

    def _generate(self, job: AnyJob) -> None:
        self._add(job, list(job.choices))
        if not job.choices:
            self._finish(job)

    def _add(self, job: AnyJob, requests: list[Request]) -> None:
        self._core.add(requests)
        for request in requests:
            request.on_change, self._owners[request] = self._changed.setdefault, job

    def _start_remote_prefills(self) -> None:
        """Stay at most one batch ahead of the engine, since KV that waits takes memory."""
        if self._node and self._awaiting_prefill:
            waiting = {job.id for request, job in self._owners.items() if request.received is not None}
            room = self._core.limits.max_batch_size - len(waiting) - self._fetching
            for job_id in list(self._awaiting_prefill)[: max(0, room)]:
                self._fetching += 1
                job = self._awaiting_prefill.pop(job_id)
                threading.Thread(target=self._fetch_prefill, args=(self._node, job), daemon=True).start()

    def _fetch_prefill(self, node: PrefillNode, job: AnyJob) -> None:
        self._inbox.put(partial(self._continue_from, job, node.fetch(self._model, job.spec)))

    def _continue_from(self, job: AnyJob, handoff: Handoff | None) -> None:
        self._fetching -= 1
        self._remote_prefills += handoff is not None
        self._fallback_prefills += handoff is None
        if job.id in self._jobs:
            self._generate(job)
            if handoff:  # each choice samples from these logits now, and takes the KV when it gets its pages
                for request in job.requests:
                    request.received, request.logits = handoff.kv, handoff.logits
                    self._advance(request)

    def _step(self) -> None:
        self._core.step()
        with_logits = [request for request in self._core.admitted if request.logits is not None or request.chunk_logits]
        for request in dict.fromkeys([*self._changed, *with_logits]):
            self._advance(request)
        self._changed.clear()
        if self._probe and self._probe.finish_reason:
            if self._probe.error:
                raise self._probe.error
            self._probe = None

    def _advance(self, request: Request) -> None:
        if (job := self._owners.get(request)) is None:
            return
        was_scoring = request is job.scoring
        try:
            self._updates += [(job.id, update) for update in job.advance(request)]
        except Exception as error:
            self._finish(job, error)
            return
        if request is not job.scoring and request not in job.choices:
            del self._owners[request]
            if was_scoring:
                self._generate(job)
            elif not job.choices:
                self._finish(job)

    def _finish(self, job: AnyJob, error: Exception | None = None) -> None:
        self._drop(job.id)
        self._post(job.id, Finished.failed(error) if error else Finished())
        if error and not isinstance(error, ApiError | InputError):
            logger.error("error: a request failed: %s", portable_error(error))
            if (
                self._probe is None and self._core.limits.generates
            ):  # if the simplest request fails too, the fault is the model's
                self._probe = self._core.create([0], SamplingParams(max_tokens=1, temperature=0))
                self._core.add([self._probe])

    def _drop(self, job_id: int) -> None:
        self._awaiting_prefill.pop(job_id, None)
        if job := self._jobs.pop(job_id, None):
            for request in job.requests:
                self._owners.pop(request, None)
                self._core.remove(request)

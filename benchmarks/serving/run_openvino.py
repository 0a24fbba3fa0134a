"""OpenVINO GenAI's continuous batching. Runs in an environment of its own."""

import time
from importlib.metadata import version
from typing import Any

import numpy as np
import openvino
import openvino_genai

from benchmarks.job import serve
from benchmarks.method import BATCH_SIZE, PREFILL_TOKENS, WARM_UP_TOKENS
from benchmarks.serving.workloads import Request


def measure(job: tuple[str, bool, list[Request]]) -> tuple[float, str]:
    folder, split_fuse, requests = job
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.dynamic_split_fuse = False, split_fuse
    scheduler.max_num_seqs, scheduler.max_num_batched_tokens, scheduler.cache_size = BATCH_SIZE, PREFILL_TOKENS, 2
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")

    def seconds(requests: list[Request]) -> float:
        """Time the requests, with at most a batch in flight, since max_num_seqs binds only the unfused scheduler."""
        start, waiting = time.perf_counter(), list(enumerate(requests))[::-1]
        running: list[tuple[Any, int]] = []
        while waiting or running:
            while waiting and len(running) < BATCH_SIZE:
                index, (prompt, count) = waiting.pop()
                config = openvino_genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, do_sample=False)
                running.append((pipeline.add_request(index, openvino.Tensor(np.array([prompt])), config), count))
            pipeline.step()
            for handle, count in [pair for pair in running if pair[0].get_status().name != "RUNNING"]:
                running.remove((handle, count))
                if (produced := len(handle.read_all()[0].generated_ids)) != count:
                    raise RuntimeError(f"Asked for {count} new tokens, but got {produced}.")
        return time.perf_counter() - start

    seconds([Request(prompt[::-1], WARM_UP_TOKENS) for prompt, _ in requests[:BATCH_SIZE]])
    return seconds(requests), f"OpenVINO GenAI {version('openvino-genai')}"


if __name__ == "__main__":
    serve(measure)

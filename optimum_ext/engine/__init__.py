"""Requests, their scheduling and their KV pages. The model is an Executor, so nothing here loads torch.

Engine turns a prompt into a Request, which EngineCore queues. In each step the Scheduler picks requests, the Allocator
gives them pages, and the Stepper launches their Rows on the Executor and appends the tokens that come back.
"""

"""Requests, their scheduling and their pages. The model is an Executor, so nothing here loads torch."""

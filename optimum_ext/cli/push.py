"""Publish an artifact on the Hub, in one commit and with a model card."""

import argparse
import json
from pathlib import Path

from .flags import TOKEN_HELP

USAGE = "-m ARTIFACT [flags] REPO"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repo_id", metavar="REPO", help="Its id on the Hub. It is created if need be.")
    parser.add_argument("-m", "--model", type=Path, required=True, help="The artifact's folder.")
    parser.add_argument("--private", action="store_true", default=None, help="Create the repository as a private one.")
    parser.add_argument("--revision", help="A branch, which is created if need be.")
    parser.add_argument("--subfolder", help="The artifact's folder within the repository.")
    parser.add_argument("--token", help=TOKEN_HELP)
    parser.add_argument("--commit_message", metavar="TEXT", help="The commit's message.")


def run(arguments: argparse.Namespace) -> None:
    from ..artifact.publishing import Repository

    repo = Repository(arguments.repo_id, arguments.private, arguments.revision, arguments.subfolder, arguments.token)
    commit = repo.push(arguments.model.expanduser(), arguments.commit_message)
    report = {"repo_id": repo.repo_id, "commit": commit.oid}
    print(json.dumps(report) if arguments.json else f"Pushed to {commit.commit_url}")

"""Child processes that start at once, for tests that kill many."""

import multiprocessing

FORKS = multiprocessing.get_context("forkserver")
# Only installed modules: Python 3.11 does not give the fork server this folder's path.
FORKS.set_forkserver_preload(
    [
        "afterword.methods.train",
        "afterword.methods.policy_gradient.method",
        "afterword.model.sharding",
        "peft",
        "pytest",
        "starlette.applications",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
        "uvicorn",
    ]
)

"""Offline work, inside the job's own Python. `node-agent/src/service/offline/` is the other side.

In a script: `llm` hooks the constructor, `session` is the link to a supervisor, and `engine`
spreads the requests. In a worker: `worker` starts `llm_worker` or `batch_worker`.
"""

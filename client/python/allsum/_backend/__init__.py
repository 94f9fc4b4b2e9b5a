"""The torch.distributed backend.

A call enters at `group`, and `router` picks its route. `steps` turns it into calls of the library, which
`communicators` posts. `calls` tracks it until it ends, and `work` is the handle that torch gets back. A call
that the reducers do not support goes through `fallback` to Gloo or NCCL (`fallback_backends`).
"""

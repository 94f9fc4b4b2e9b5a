"""The torch.distributed backend.

A call comes in at `group`, is turned into the library's steps by `plans`, and is posted by `links` on one of
the group's communicators. `calls` follows it from there, and `work` is the handle that torch gets back. What
the reducers cannot do goes through `fallback` to `underneath`.
"""

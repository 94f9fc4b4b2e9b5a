"""The torch.distributed backend.

A call enters at `backend`, below torch's dispatcher, and `router` picks its route. `steps` turns it into
calls of the library, which `communicators` posts. `sequencer` holds back one that cannot start yet, `calls`
tracks it until it ends, and `work` is the handle that torch gets. A call that the reducers lack goes to
`gloo` or `nccl`. `wires` has the backend's part in choosing a wire. `hooks` orders the calls of DDP's hooks,
and `host_share` and `residual` serve allsum's own. `survivors` and `shrink_group` serve `dist.shrink_group`.
All that an older torch needs is in `older_torch`.
"""

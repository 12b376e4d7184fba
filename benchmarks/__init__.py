"""Our speed beside the peer's, in one run. The peer, Ultralytics, is only ever called as a black box."""

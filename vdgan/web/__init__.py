"""`vdgan serve` and `vdgan study`: the pages, the server and the human studies."""

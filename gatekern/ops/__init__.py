"""The ops: signatures, checks and autograd. Import them from `gatekern`; the rest is internal."""

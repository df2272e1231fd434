"""Other libraries. None of them is a dependency, and only `torchrec` here imports one."""

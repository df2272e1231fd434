"""What ran in a patched stack of Linears."""


def fused_linears(result):
    """How many `dense_layer`s the result went through."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return sum(node.name().startswith("DenseLayer") for node in seen)

// gatekern._cuda's own binding, over kernels that are never launched. See host_time.py.
#include "cuda/module.cpp"

template <class Params>
void gatekern::cuda::run(const Params&, cudaStream_t) {}

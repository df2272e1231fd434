// Matrix products of half-precision or TF32 factors, summed in float32.
#pragma once

#include "statement.h"

namespace ptx {

Action decode_mma(Statement&);
Action decode_wgmma(Statement&);

// Faults if the instruction touches a register that an unfinished wgmma uses.
void check_beside_wgmma(const Instruction&, Products&);

}  // namespace ptx

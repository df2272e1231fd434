// Every kernel, by its record. Only the two module.cpp include this.
#pragma once

#include "params/batch_norm.h"
#include "params/bilinear_dot.h"
#include "params/bilinear_interaction.h"
#include "params/bilinear_wide.h"
#include "params/dense_layer.h"
#include "params/distinct_pairs.h"
#include "params/gate_multiply.h"
#include "params/gate_penalties.h"
#include "params/gated_mixture.h"
#include "params/masked_embedding.h"
#include "params/ranker.h"
#include "params/rounding.h"
#include "params/squeeze_excite.h"
#include "params/squeeze_excite_plus.h"
#include "params/sums.h"
#include "params/table_update.h"

namespace gatekern {

// Calls cpu(record) for each kernel that the CPU has, and gpu(record) for each that CUDA has.
template <class Cpu, class Gpu>
void for_each_kernel(Cpu cpu, Gpu gpu) {
  const auto both = [&](auto record) { cpu(record), gpu(record); };

  cpu(BatchNormForward{}), cpu(BatchNormBackward{});

  both(BilinearForward{}), cpu(BilinearBackward{}), gpu(BilinearBackwardInParts{});
  gpu(BilinearFactors{}), gpu(BilinearPairs{}), gpu(BilinearFields{});

  both(BilinearDotForward{}), both(BilinearDotBackward{});
  both(BilinearDotByPairForward{}), both(BilinearDotByPairBackward{});

  cpu(NumberPairs{}), cpu(DistinctPairsForward{}), cpu(DistinctPairsBackward{});

  cpu(CountNonzeros{}), cpu(AllFinite{}), cpu(FinishProduct{});
  cpu(DenseProduct{}), cpu(DenseGradients{});

  both(GateMultiplyForward{}), cpu(GateMultiplyBackward{});
  gpu(GateMultiplyBackwardBySample{}), gpu(GateMultiplyBackwardByGroup{});

  cpu(GatePenaltiesForward{}), gpu(GatePenaltiesForwardInBlocks{}), both(GatePenaltiesBackward{});

  both(GatedMixtureForward{}), both(GatedMixtureBackward{});

  both(MaskedEmbeddingForward{}), cpu(MaskedEmbeddingBackward{});
  gpu(MaskedEmbeddingBackwardByPosition{});

  both(SqueezeExciteForward{}), cpu(SqueezeExciteBackward{}), gpu(SqueezeExciteBackwardInBlocks{});
  cpu(FieldGatesForward{}), cpu(FieldGatesBackward{});

  cpu(TableUpdateInPlace{}), gpu(TableUpdateInRuns{}), gpu(TableKeys{});
  cpu(RowGradientNorm{}), gpu(RowGradientSquares{}), cpu(HugePages{}), both(RoundingInPlace{});

  cpu(SqueezeExcitePlusForward{}), cpu(SqueezeExcitePlusBackward{}), both(SqueezeExcitePlusParts{});
  both(SqueezeExcitePlusNorm{}), both(SqueezeExcitePlusNormBackward{});

  cpu(RankRequest{});

  gpu(AddUp{}), gpu(SortedRuns{}), gpu(SumRows{});
}

}  // namespace gatekern

/* What a lowering did, and why it left the rest wide. docs/precision.md lists the keys. */
#pragma once

#include "precision/search/mix.h"

/* Of the lowerer's result. `first` is the mix before any widening. */
json_t *describe_lowering(const Lowerer *lowerer, const Mix *first, const Mix *mix);

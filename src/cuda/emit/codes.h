/* What the families that decode packed weights share. */
#pragma once

#include "cuda/emit/draft.h"

/* A kernel's last two operands are its codes and their parameters. */
bool has_zero_points(const Kernel *kernel);
/* What packed_codes.cuh needs, and the arguments `codes`, `parameters`, `block`, and the `blocks` of a row. */
void add_codes(Draft *draft);

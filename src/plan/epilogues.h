/* Moves a map into the epilogue of the product or convolution whose results it reads, which then has several stores. */
#pragma once

#include "plan/plan.h"

void extend_epilogues(Arena *arena, Arena *scratch, Plan *plan);

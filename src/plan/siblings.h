/* Horizontal fusion: maps that follow each other, and do not depend on each other, share a launch. */
#pragma once

#include "plan/plan.h"

/* Before the buffers are placed. */
void join_siblings(Arena *arena, Plan *plan);

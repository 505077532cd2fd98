#pragma once

#include "plan/plan.h"

/* Gives each workspace buffer its offset, and the plan its workspace_bytes. */
void place_buffers(Arena *scratch, Plan *plan, bool reuses);

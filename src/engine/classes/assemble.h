/* From plans of one form, at each point of a class's formulas, to the class's own plan. */
#pragma once

#include "engine/classes/class.h"

typedef struct SampledPlan {
    Plan *plan; /* from plan_fuse */
    Unknowns unknowns;
} SampledPlan;

/* The last plan is the pattern's, and must last as the class does. All are changed. False if they fit no formulas. */
bool assemble_class(Arena *arena, Arena *scratch, const Selector *selector, const SampledPlan *plans,
                    ShapeClass *class);
